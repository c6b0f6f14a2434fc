"""python store_in_orthanc.py ORTHANC FOLDER FILE...: send the files to a new Orthanc, and print its studies as JSON.

Orthanc listens on every address, so this is for a network namespace of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

import requests

orthanc, folder, *files = sys.argv[1:]
configuration = Path(folder, "orthanc.json")
configuration.write_text(json.dumps({"StorageDirectory": folder, "HttpPort": 8042, "DicomServerEnabled": False}))
address = "http://127.0.0.1:8042"
with subprocess.Popen([orthanc, configuration]) as server:
    try:
        session = requests.Session()
        session.trust_env = False
        session.mount(
            address, requests.adapters.HTTPAdapter(max_retries=requests.adapters.Retry(9, backoff_factor=0.1))
        )
        session.get(f"{address}/system").raise_for_status()
        for file in files:
            session.post(f"{address}/instances", Path(file).read_bytes()).raise_for_status()
        studies = session.get(f"{address}/studies?expand").json()
        for study in studies:
            study["Series"] = session.get(f"{address}/studies/{study['ID']}/series").json()
        print(json.dumps(studies))
    finally:
        server.terminate()
