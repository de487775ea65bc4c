#!/bin/bash
# This is the main process of a container that is a worker. It runs as any user, and installs no system package.
set -euo pipefail
# The kernel drops a signal for which process 1 has no handler.
trap 'exit 0' TERM INT QUIT
# These say whether ClearML needs the image's certificate authorities, and whether git uses an SSH key.
needs_authorities='@needs_authorities@'
needs_ssh='@needs_ssh@'
home=${AUTOSCALER_HOME:-}
missing=()

# Our programs are found through the working directory, which this variable would prevent.
unset PYTHONSAFEPATH
# With these, pip would install a task's packages outside its environment, or fail.
unset PIP_USER PIP_TARGET PIP_PREFIX
python=
for name in python3 python python3.{20..9}; do
    if command -v "$name" >/dev/null && "$name" -Ic 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
        python=$name
        break
    fi
done
has_passwd_entry=yes
if [ -z "$python" ]; then
    missing+=("Python 3.9 or later")
else
    for module in ssl zlib ctypes venv http.client; do
        "$python" -Ic "import $module" 2>/dev/null || missing+=("Python's module $module")
    done
    "$python" -Ic 'import os, pwd; pwd.getpwuid(os.getuid())' 2>/dev/null || has_passwd_entry=
    if [ "$needs_authorities" ] && ! "$python" -Ic '
import os, ssl
paths = ssl.get_default_verify_paths()
assert paths.cafile or os.listdir(paths.capath or "")' 2>/dev/null; then
        missing+=("certificate authorities (the package ca-certificates)")
    fi
fi
# git's own scripts need sed, basename and uname to clone a repository.
for tool in git sh cat cp mkdir sed basename uname ${needs_ssh:+ssh}; do
    command -v "$tool" >/dev/null || missing+=("$tool")
done
if [ "$needs_ssh" ] && [ -z "$has_passwd_entry" ]; then
    missing+=("a passwd entry for uid $UID (ssh needs one for agent.git.ssh_key)")
fi
[ -d "$home" ] && [ -w "$home" ] || missing+=("a writable folder in AUTOSCALER_HOME")
if [ ${#missing[@]} != 0 ]; then
    printf -v list '%s, ' "${missing[@]}"
    echo "autoscaler: this image cannot run a worker, because it lacks: ${list%, }" >&2
    exit 1
fi

if [ "${HOME:-/}" = / ] || ! { [ -d "$HOME" ] && [ -w "$HOME" ]; }; then
    # The image's own `pip install --user` stays visible.
    if [ -d "${HOME:-}/.local/lib" ]; then
        export PYTHONUSERBASE=${PYTHONUSERBASE:-${HOME:-}/.local}
    fi
    export HOME=$home/home
    mkdir -p "$HOME"
fi
# Without a passwd entry or this variable, getpass.getuser() fails, and PyTorch calls it.
[ "$has_passwd_entry" ] || export USER=${USER:-worker}
# GKE mounts the driver's files here, where only CUDA's own images look.
if [ -d /usr/local/nvidia/lib64 ]; then
    export PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
fi
# bash makes up a PATH if the image has none, and does not export it.
export PATH

cd "$home"
mkdir -p stage1/autoscaler_node/{boot,clearml,host,network,probe,access}
# @files@
cd stage1
# bash stays process 1 and passes signals on. After an `exec`, one that came while Python starts would be lost.
"$python" -m autoscaler_node.container_init "$home" &
trap 'waits=yes; kill $! 2>/dev/null || true' TERM INT QUIT
waits=yes
while [ "$waits" ]; do
    waits='' status=0
    wait $! || status=$?
done
# Status 143 means that the signal ended Python before it had begun.
exit $((status == 143 ? 0 : status))
