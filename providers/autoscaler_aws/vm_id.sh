#!/bin/bash
# Prints this VM's instance id, asked of IMDSv2. The provider fills in the address.
python3 -I - '@ENDPOINT@' <<'PYTHON'
import http.client, re, sys, time

def ask(method, path, headers):
    # Unlike urllib, http.client ignores the proxy variables.
    link = http.client.HTTPConnection(sys.argv[1], timeout=2)
    link.request(method, "/latest/" + path, headers={**headers, "User-Agent": "cloud-autoscaler"})
    answer = link.getresponse()
    if answer.status != 200:
        raise OSError("HTTP %d for %s" % (answer.status, path))
    return answer.read().decode().strip()

for pause in 0, 0.2, 0.5, 1, 2:
    time.sleep(pause)
    try:
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        vm = ask("GET", "meta-data/instance-id", {"X-aws-ec2-metadata-token": token})
        if re.fullmatch(r"i-\w+", vm):
            print(vm)
            sys.exit()
        why = "empty or malformed id"
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = error
sys.exit("No instance id from %s: %s" % (sys.argv[1], why))
PYTHON
