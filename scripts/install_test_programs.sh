#!/usr/bin/env bash
# The programs that the tests drive, from Debian or Ubuntu: a browser, a DICOM validator, a PACS, a DICOM toolkit,
# a database server and a reverse proxy. The tests start each for themselves, on the loopback.
set -euo pipefail

missing=()
for pair in chromium:chromium dciodvfy:dicom3tools Orthanc:orthanc ip:iproute2 dcmj2pnm:dcmtk nginx:nginx-light; do
  PATH="$PATH:/usr/sbin" command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
compgen -G "/usr/lib/postgresql/*/bin/initdb" > /dev/null || missing+=(postgresql)
[ -e /usr/share/orthanc/plugins/libOrthancDicomWeb.so ] || missing+=(orthanc-dicomweb)
[ "${#missing[@]}" -gt 0 ] || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
for pair in orthanc:orthanc nginx-light:nginx postgresql:postgresql; do  # each package starts a server of its own
  if [[ " ${missing[*]} " == *" ${pair%:*} "* ]] && [ -d /run/systemd/system ]; then
    "${as_root[@]}" systemctl disable --now "${pair#*:}"
  fi
done
