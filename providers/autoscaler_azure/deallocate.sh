#!/bin/bash
# Deallocates this VM under its managed identity, or with --check only asks whether it may.
# The provider fills in the metadata service's address, Resource Manager's, and a user-assigned identity.
exec python3 -I - '@ENDPOINT@' @RESOURCE_MANAGER@ @IDENTITY@ "$@" <<'PYTHON'
import fnmatch, http.client, json, sys, time, urllib.error, urllib.parse, urllib.request

metadata, manager, identity = sys.argv[1:4]
only_check = "--check" in sys.argv[4:]
# The VM is billed whether it waits or powers off, so it waits. A check holds up the boot.
PAUSES, TIMEOUT = ((0, 1), 4) if only_check else ((0, 1, 2, 4, 8, 15, 30, 60, 60, 60), 20)
FINAL = (400, 401, 403, 404)

class NoRedirect(urllib.request.HTTPRedirectHandler):
    # It would take the token elsewhere.
    def redirect_request(self, *_):
        return None

def ask(url, headers, body=None, proxies=None):
    opener = urllib.request.build_opener(NoRedirect, urllib.request.ProxyHandler(proxies))
    opener.addheaders = [("User-Agent", "cloud-autoscaler")]
    with opener.open(urllib.request.Request(url, body, headers), timeout=TIMEOUT) as answer:
        return json.loads(answer.read() or "{}")

def ask_metadata(path, **query):
    url = "http://%s/metadata/%s?api-version=2021-02-01&%s" % (metadata, path, urllib.parse.urlencode(query))
    return ask(url, {"Metadata": "true"}, proxies={})

def covers(patterns, action):
    return any(fnmatch.fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns or [])

def attempt():
    vm = ask_metadata("instance/compute")
    if vm.get("storageProfile", {}).get("osDisk", {}).get("diffDiskSettings", {}).get("option"):
        refuse("its OS disk is ephemeral")
    which = {"msi_res_id": identity} if identity else {}
    token = ask_metadata("identity/oauth2/token", resource=manager + "/", **which)["access_token"]
    url, headers = manager + urllib.parse.quote(vm["resourceId"]), {"Authorization": "Bearer " + token}
    if not only_check:
        ask(url + "/deallocate?api-version=2024-07-01", {**headers, "Content-Type": "application/json"}, b"")
        print("autoscaler: Azure is deallocating this VM")
        return
    # The id of a Uniform set's member ends in virtualMachineScaleSets/NAME/virtualMachines/NUMBER.
    action = "/".join(["Microsoft.Compute", *vm["resourceId"].split("/")[7::2], "deallocate/action"])
    roles = ask(url + "/providers/Microsoft.Authorization/permissions?api-version=2022-04-01", headers)["value"]
    if not any(covers(role.get("actions"), action) and not covers(role.get("notActions"), action) for role in roles):
        refuse("its identity lacks " + action)

def refuse(why):
    sys.exit("autoscaler: this VM cannot deallocate itself, so it is billed even when powered off: %s" % why)

for pause in PAUSES:
    time.sleep(pause)
    try:
        attempt()
        sys.exit()
    except urllib.error.HTTPError as error:
        why = "%s answered HTTP %d" % (error.filename.partition("?")[0], error.code)
        if error.code in FINAL:
            break
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        why = repr(error)
refuse(why)
PYTHON
