#!/bin/bash
# Packs three image layers in FOLDER from the guests' ROOTFS and the packages in APT_FOLDER, and unpacks CNI plugins.
# base.tar has bash, coreutils, grep, sed and Python. git.tar adds git, and venv.tar what `python3 -m venv` needs.
# They hold only the files that they need, since importing a whole system takes ten seconds or more.
# Usage: unshare --mount build_layers.sh FOLDER ROOTFS APT_FOLDER
set -euo pipefail
mkdir -p "$1"/{added,system,cni}
cd "$1"

for package in "$3"/{git_,lib,python3}*.deb; do
    dpkg-deb --extract "$package" added
done
mount -t overlay -o "lowerdir=$PWD/added:$2" layers system

# Prints the given files, the targets of those that are links, and the libraries that they load.
with_libraries() {
    chroot system bash -s "$@" <<'SCRIPT'
for file in $@ $(ldd $@ 2>&1 | grep -oP '\s\K/\S+(?= \()'); do
    echo "$(realpath "${file%/*}")/${file##*/}"
    realpath "$file"
done | sort -u | cut -c2-
SCRIPT
}

mapfile -t tools < <(dpkg-query --root="$2" --listfiles bash dash coreutils grep sed | grep -E '^(/usr)?/bin/.')
# The loader is reached through a link to a link.
with_libraries "${tools[@]}" '/usr/lib/*/ld-linux*' /usr/bin/python3 '/usr/lib/python3*/lib-dynload/*.so' \
    '/usr/lib/*/lib'{gcc_s.so.1,pthread.so.0,dl.so.2,rt.so.1,util.so.1} | grep -v lib-dynload >base.list
(cd "$2" && tar --create --file="$OLDPWD/base.tar" --no-recursion tmp root etc bin lib* \
    --recursion usr/lib/python3.* usr/lib/locale etc/{python3.*,passwd,group} usr/lib/os-release \
    --files-from="$OLDPWD/base.list")
with_libraries /usr/bin/git /usr/lib/git-core/git-remote-http | grep -vxFf base.list | grep -v git-core >git.list
tar --create --file=git.tar --directory=system usr/{lib,share}/git-core --files-from=git.list
(cd added && tar --create --file=../venv.tar usr/lib/python3.* usr/share/python-wheels)
umount system

apt-get download containernetworking-plugins
dpkg-deb --extract containernetworking-plugins*.deb added
mv added/usr/lib/cni/{ptp,host-local,loopback} cni
rm -r added system ./*.{list,deb}
