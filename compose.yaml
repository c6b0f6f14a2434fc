# A site and its database. This file has never been run; docs/site_operation.md has the steps.
# DEMUR_DATABASE_PASSWORD is required. DEMUR_DICOM_ADDRESS is the address of this machine that the PACS calls.
services:
  database:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: demur
      POSTGRES_PASSWORD: ${DEMUR_DATABASE_PASSWORD:?choose a password for the database}
    volumes:
      - ledger:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, demur]
      interval: 5s

  site:
    build: .
    restart: unless-stopped
    depends_on:
      database:
        condition: service_healthy
    environment:
      PGPASSWORD: ${DEMUR_DATABASE_PASSWORD}
    ports:
      - ${DEMUR_DICOM_ADDRESS:-127.0.0.1}:11112:11112
      - 127.0.0.1:8044:8044  # for a reverse proxy on this machine
    volumes:
      - site:/data
    stop_grace_period: 1m

volumes:
  ledger:
  site:
