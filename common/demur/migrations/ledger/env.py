"""Alembic runs this, with the connection that `Ledger` gives it. The whole upgrade is one transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
