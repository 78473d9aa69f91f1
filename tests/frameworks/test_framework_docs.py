"""The manual's pages whose examples import a framework."""

import manual
import pytest


@pytest.mark.parametrize("page", manual.python_pages(with_frameworks=True), ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    manual.run_page(page, tmp_path)
