"""Fixed looks for commissioning, what the thresholds decided of a void study, and audits found ungradable."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_UNGRADABLE = -2


def upgrade() -> None:
    op.drop_table("trials")  # forecasts, which were made again after every read
    op.create_table(
        "looks",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("change_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("reports", sa.JSON(), nullable=False),
        sa.Column("skipped", sa.Integer(), nullable=False),
        sa.Column("more_reads", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["change_id"], ["changes.id"], name="fk_looks_change_id"),
        sa.PrimaryKeyConstraint("id", name="pk_looks"),
        sa.UniqueConstraint("change_id", "number", name="uq_looks_change_id_number"),
    )
    for name in ("threshold_outcome", "threshold_status"):
        op.add_column("reports", sa.Column(name, sa.String(), nullable=False, server_default=""))
    op.execute("UPDATE reports SET threshold_outcome = outcome, threshold_status = status")
    _mark_ungradable_audits(op.get_bind())


def _mark_ungradable_audits(connection: sa.Connection) -> None:
    """They had no label, as if they had not been asked. Only the read itself kept that it could not be judged."""
    blind_reads = sa.text(
        "SELECT study_id, bundle, labels FROM reads JOIN reports ON reports.id = reads.report_id WHERE blind"
    )
    of_the_study = "SELECT id FROM reports WHERE study_id = :study AND bundle = :bundle AND audited"
    mark = sa.text(
        f"UPDATE answers SET audit_label = {_UNGRADABLE} WHERE audit_label IS NULL AND image = :image AND "
        f"instance = :instance AND target = :target AND report_id IN ({of_the_study})"
    )
    for study, bundle, labels in connection.execute(blind_reads).all():
        for image, instance, target, label in json.loads(labels) if isinstance(labels, str) else labels:
            if label is None:
                place = {"study": study, "bundle": bundle, "image": image, "instance": instance, "target": target}
                connection.execute(mark, place)
    op.execute(
        f"UPDATE reports SET audit_label = {_UNGRADABLE} WHERE audited AND audit_label IS NULL AND id IN "
        f"(SELECT report_id FROM answers WHERE audit_label = {_UNGRADABLE} AND status = 'accepted')"
    )
