"""`/health` and `/metrics`, for a load balancer and for Prometheus. Neither needs a sign-in.

Neither names a patient. Nor does either count outcomes, which could give away one that awaits its blind read.
"""

import time
from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from demur.site.folder import latest_change
from demur.site.ledger import LedgerError
from demur.site.schema import Change, Delivery, Report, State, Study
from demur.site.service import Service
from demur.site.spool import disk_is_full
from demur.site.worklist import BLIND, awaits_blind_read


def health_routes(service: Service) -> APIRouter:
    routes, registry = APIRouter(), CollectorRegistry()
    registry.register(_Metrics(service))

    @routes.api_route("/health", methods=["GET", "HEAD"])
    def health() -> Response:
        troubles = troubles_of(service)
        return JSONResponse({"status": "failing" if troubles else "ok", "troubles": troubles}, 503 if troubles else 200)

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def troubles_of(service: Service) -> list[str]:
    """What keeps this node from its work. A PACS that is down, or a suspended bundle, is no fault of the node's."""
    troubles = [f"{worker.name} fails" for worker in service.workers if worker.error or not worker.is_alive()]
    try:
        with service.site.ledger.reading() as session:
            session.scalar(select(func.max(Change.id)))
    except LedgerError:
        troubles.append("the ledger cannot be read")
    return troubles + ["the disk is nearly full"] * disk_is_full(service.site)


class _Metrics(Collector):
    """All but `demur_healthy` are of the whole ledger, and so the same on every node."""

    def __init__(self, service: Service) -> None:
        self.service, self.site = service, service.site

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("demur_healthy", "Whether /health is ok.", not troubles_of(self.service))
        try:
            with self.site.ledger.reading() as session:
                yield from [*self._of_studies(session), *self._of_bundles(session), *self._of_destinations(session)]
        except LedgerError:
            return

    def _of_studies(self, session: Session) -> Iterator[Metric]:
        received, latest = session.execute(select(func.count(), func.max(Study.last_received))).one()
        waiting, since = session.execute(select(func.count(), func.min(Study.waiting_since)).where(Study.waiting)).one()
        yield CounterMetricFamily("demur_studies_received", "Studies received.", received)
        yield GaugeMetricFamily("demur_studies_waiting", "Studies that await a report.", waiting)
        longest = max(time.time() - since, 0) if since else 0
        yield GaugeMetricFamily("demur_longest_wait_seconds", "How long the oldest of those has waited.", longest)
        yield GaugeMetricFamily("demur_last_received_timestamp_seconds", "When the last object came.", latest or 0)

    def _of_bundles(self, session: Session) -> Iterator[Metric]:
        states = GaugeMetricFamily("demur_bundle_state", "1 for the state that it is in.", labels=["bundle", "state"])
        for bundle in self.site.bundles:
            present = latest_change(session, bundle).state
            for state in get_args(State):
                states.add_metric([bundle, state], state == present)
        yield states
        counted = (
            (CounterMetricFamily, "demur_studies_reported", "Studies reported.", Report.current),
            (GaugeMetricFamily, "demur_worklist_studies", "Studies on the worklist.", Report.to_read),
            (
                GaugeMetricFamily,
                "demur_unread_audits",
                "Blind reads awaited.",
                Report.to_read & (Report.shown_as == BLIND),
            ),
        )
        for family, name, meaning, condition in counted:
            query = select(Report.bundle, func.count()).where(condition).group_by(Report.bundle)
            numbers, metric = dict(session.execute(query).all()), family(name, meaning, labels=["bundle"])
            for bundle in self.site.bundles:
                metric.add_metric([bundle], numbers.get(bundle, 0))
            yield metric

    def _of_destinations(self, session: Session) -> Iterator[Metric]:
        is_due = Delivery.due.is_not(None)
        holds = self.site.settings.results.hold_until_read
        is_held = Delivery.report_id.in_(select(Report.id).where(awaits_blind_read())) & holds
        counted = (
            (CounterMetricFamily, "demur_objects_delivered", "Objects that it took.", Delivery.sent_at.is_not(None)),
            (GaugeMetricFamily, "demur_objects_undelivered", "Objects in the outbox.", is_due),
            (GaugeMetricFamily, "demur_objects_held", "Those that await a blind read.", is_due & is_held),
            (
                GaugeMetricFamily,
                "demur_objects_failing",
                "Those whose last try failed.",
                is_due & (Delivery.error != ""),
            ),
        )
        for family, name, meaning, condition in counted:
            query = select(Delivery.destination, func.count()).where(condition).group_by(Delivery.destination)
            numbers, metric = dict(session.execute(query).all()), family(name, meaning, labels=["destination"])
            for destination in self.site.settings.outboxes:
                metric.add_metric([destination or "send_to"], numbers.get(destination, 0))
            yield metric
