#!/bin/bash
# Prints this VM's id, NAME.ZONE, asked of the metadata server. The provider fills in the address.
python3 -I - '@ENDPOINT@' <<'PYTHON'
import http.client, re, sys, time

def ask(key):
    # Unlike urllib, http.client ignores the proxy variables.
    link = http.client.HTTPConnection(sys.argv[1], timeout=2)
    headers = {"Metadata-Flavor": "Google", "User-Agent": "cloud-autoscaler"}
    link.request("GET", "/computeMetadata/v1/instance/" + key, headers=headers)
    answer = link.getresponse()
    if answer.status != 200:
        raise OSError("HTTP %d for %s" % (answer.status, key))
    return answer.read().decode().strip()

for pause in 0, 0.2, 0.5, 1, 2:
    time.sleep(pause)
    try:
        vm = ask("name") + "." + ask("zone").rpartition("/")[2]
        if re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", vm):
            print(vm)
            sys.exit()
        why = "empty or malformed name or zone"
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = error
sys.exit("No VM id from %s: %s" % (sys.argv[1], why))
PYTHON
