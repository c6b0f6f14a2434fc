import shutil

import pytest

from demur.site.commissioning import commission
from demur.site.folder import Site
from ward import Ward, new_site, write_bundle


@pytest.fixture(scope="session")
def band(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundles") / "band")


@pytest.fixture
def ward(band, tmp_path):
    """A new site, in shadow."""
    return Ward(new_site(tmp_path / "site", [band]))


@pytest.fixture(scope="session")
def commissioned(band, tmp_path_factory):
    audit = {"reads_to_commission": 80, "share": 0.5, "share_after_warning": 0.9}
    site = new_site(tmp_path_factory.mktemp("commissioned") / "site", [band], audit=audit)
    (site.root / "secret.key").write_text("so that every run draws the same studies")
    ward = Ward(site)
    ward.receive_usual("shadow", 90)
    ward.read(ward.reports())
    commission(site, "band", "Dr Head", {})
    site.ledger.close()
    return site.root


@pytest.fixture
def live(commissioned, tmp_path):
    """A site that has just gone live, on 90 blind reads. It audits half of its studies."""
    return Ward(Site.open(shutil.copytree(commissioned, tmp_path / "site")))
