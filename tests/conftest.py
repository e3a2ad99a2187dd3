import functools
import os
import shutil

import pytest
import tiny
import torch
import transformers
from helpers import OTHERS
from quantized import quantized_pair

from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage

transformers.logging.disable_progress_bar()
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests that take minutes each")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        family = getattr(item, "callspec", None) and item.callspec.params.get("family")
        if family in OTHERS and not item.get_closest_marker("every_family"):
            item.add_marker(pytest.mark.extended)
        if item.get_closest_marker("extended") and not config.getoption("--extended"):
            item.add_marker(pytest.mark.skip(reason="takes minutes: run `make test-extended`"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family, **overrides) -> a folder that tests share, and so must not change."""

    @functools.cache
    def make(family, **overrides):
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in overrides.items()}
        return tiny.add_tokenizer(tiny.FAMILIES[family](tmp_path_factory.mktemp(family), **fields))

    return make


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path_factory):
    """The same, as a copy to change."""
    return lambda family, **overrides: shutil.copytree(
        checkpoint(family, **overrides), tmp_path_factory.mktemp("own") / family
    )


@pytest.fixture(scope="session")
def every_format(checkpoint, tmp_path_factory):
    """(folder, options) for each weight format, source layout and kind of feed-forward."""
    glm, scratch = checkpoint("glm4_moe", moe_intermediate_size=160), tmp_path_factory.mktemp
    jobs = [(checkpoint("gpt_oss", intermediate_size=128, mxfp4=mxfp4), {}) for mxfp4 in (True, False)]
    jobs += [(glm, dict(dtype="bfloat16")), (glm, dict(quantize="int8")), (glm, dict(quantize="int4", backend="torch"))]
    jobs += [
        (quantized_pair(source, glm, scratch(source))[0], {})
        for source in ("fp8-128", "fp8-channel", "gptq-v2", "gptq-ordered")
    ]
    convert(jobs[-1][0], converted := scratch("converted"), Storage())
    convert(glm, int4 := scratch("int4"), Storage("int4"))
    return [*jobs, (converted, {}), (int4, {}), (checkpoint("granitemoe"), dict(dtype="float16"))]
