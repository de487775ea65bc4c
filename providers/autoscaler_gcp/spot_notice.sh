#!/bin/bash
# Waits until this VM is preempted, then prints the seconds that it has left. The provider fills in the address.
exec python3 -I - '@ENDPOINT@' <<'PYTHON'
import http.client, sys, time

SHUTDOWN_SECONDS = 30

def ask(key):
    # Unlike urllib, http.client ignores the proxy variables.
    link = http.client.HTTPConnection(sys.argv[1], timeout=2)
    try:
        headers = {"Metadata-Flavor": "Google", "User-Agent": "cloud-autoscaler"}
        link.request("GET", "/computeMetadata/v1/instance/" + key, headers=headers)
        answer = link.getresponse()
        return answer.read().decode().strip() if answer.status == 200 else ""
    except (OSError, ValueError, http.client.HTTPException):
        return ""
    finally:
        link.close()

# Short polls, as a long one that hangs unnoticed would miss the whole notice.
while ask("preempted") != "TRUE":
    time.sleep(0.5)
warning = ask("attributes/autoscaler-spot-notice-seconds")
print(SHUTDOWN_SECONDS + (int(warning) if warning.isdecimal() else 0))
PYTHON
