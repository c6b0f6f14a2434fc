"""Fixed looks for commissioning, void and withdrawn reports, destinations, sessions, and other makers' products."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_UNGRADABLE = -2
_RECALLED = "An alarm has put this result in doubt, so it is recalled and void. A person should read this study."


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
    _add_corrections()
    _add_access()
    _add_products()


def _add_corrections() -> None:
    """An alarm used to leave the reports that it recalled standing in the PACS, so those are owed a correction."""
    of_a_delivery = [("deliveries", name) for name in ("destination", "kind", "series_uid")]
    for table, name in (("studies", "issuer"), ("reports", "to_void"), *of_a_delivery):
        op.add_column(table, sa.Column(name, sa.String(), nullable=False, server_default=""))
    op.create_index("ix_studies_patient", "studies", ["patient"])
    op.create_index("ix_reports_to_void", "reports", ["to_void"])
    recalled = "UPDATE reports SET to_void = :reason WHERE recalled AND \"current\" AND validated = 'here'"
    op.execute(sa.text(recalled).bindparams(reason=_RECALLED))
    op.add_column("studies", sa.Column("waiting_since", sa.Double(), nullable=False, server_default="0"))
    op.add_column("studies", sa.Column("filed_under", sa.LargeBinary(), nullable=True))
    with op.batch_alter_table("instances") as instances:
        instances.add_column(sa.Column("variant", sa.Integer(), nullable=False, server_default="0"))
        instances.add_column(sa.Column("arrival", sa.Integer(), nullable=False, server_default="0"))
        instances.add_column(sa.Column("withdrawn", sa.Boolean(), nullable=False, server_default=sa.false()))
        instances.add_column(sa.Column("passed_over", sa.String(), nullable=False, server_default=""))
        instances.drop_constraint("uq_instances_study_id_uid")
        instances.create_unique_constraint("uq_instances_study_id_uid_variant", ["study_id", "uid", "variant"])
    op.create_index("ix_instances_uid", "instances", ["uid"])


def _add_access() -> None:
    op.execute("ALTER TABLE accounts DROP COLUMN session_key")  # sessions are now rows, so readers sign in again
    op.create_table(
        "visits",
        sa.Column("id", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("key", "name", "token")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("since", "active")),
        sa.PrimaryKeyConstraint("id", name="pk_visits"),
        sa.UniqueConstraint("key", name="uq_visits_key"),
    )
    op.create_table(
        "access_log",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("who", "action", "address")),
        sa.Column("study_id", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_access_log_study_id"),
        sa.PrimaryKeyConstraint("id", name="pk_access_log"),
    )
    op.create_index("ix_access_log_study_id", "access_log", ["study_id"])


def _add_products() -> None:
    op.add_column("studies", sa.Column("awaits_result_until", sa.Double(), nullable=True))
    op.create_index("ix_studies_awaits_result_until", "studies", ["awaits_result_until"])
    texts = ("product", "source", "accession", "patient", "made", "version", "side", "image", "target")
    op.create_table(
        "product_answers",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("study_id", sa.Integer(), nullable=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in texts),
        *(sa.Column(name, sa.JSON(), nullable=False) for name in ("probabilities", "evidence")),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_product_answers_study_id"),
        sa.PrimaryKeyConstraint("id", name="pk_product_answers"),
    )
    for name in ("study_id", "accession"):
        op.create_index(f"ix_product_answers_{name}", "product_answers", [name])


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
