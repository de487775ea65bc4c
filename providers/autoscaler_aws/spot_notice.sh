#!/bin/bash
# Waits for EC2's spot notice, and prints the seconds that this VM has left. The provider fills in the address.
exec python3 -I - '@ENDPOINT@' <<'PYTHON'
import calendar, http.client, json, sys, time

def ask(method, path, headers):
    # Unlike urllib, http.client ignores the proxy variables.
    link = http.client.HTTPConnection(sys.argv[1], timeout=2)
    link.request(method, "/latest/" + path, headers={**headers, "User-Agent": "cloud-autoscaler"})
    answer = link.getresponse()
    if answer.status != 200:
        raise OSError(answer.status)
    return answer.read().decode().strip()

while True:
    try:
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        notice = json.loads(ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}))
        ends_at = calendar.timegm(time.strptime(notice["time"], "%Y-%m-%dT%H:%M:%SZ"))
        break
    except (OSError, ValueError, KeyError, http.client.HTTPException):
        # Until there is a notice, the answer is 404.
        time.sleep(2)
# The bounds are for a VM whose clock is wrong.
print(min(max(round(ends_at - time.time()), 15), 120))
PYTHON
