#!/usr/bin/env bash
# The programs that the tests drive, from Debian or Ubuntu: a browser, a DICOM validator, a PACS and a DICOM toolkit.
set -euo pipefail

missing=()
for pair in chromium:chromium dciodvfy:dicom3tools Orthanc:orthanc ip:iproute2 dcmj2pnm:dcmtk; do
  PATH="$PATH:/usr/sbin" command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
[ "${#missing[@]}" -gt 0 ] || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
if [[ " ${missing[*]} " == *" orthanc "* ]] && [ -d /run/systemd/system ]; then
  "${as_root[@]}" systemctl disable --now orthanc  # the package starts a PACS on every address; the tests run their own
fi
