"""Each kind of entry in the table of aliases, tried as code for the last release would."""

import importlib
import pickle
import subprocess
import sys
from unittest import mock

import pytest

from ucm_adapt import config
from ucm_adapt.vllm.planner import groups, inputs, planner
from ucm_adapt.vllm.planner.request_state import LookupState, RequestState


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_old_path_is_the_very_same_module():
    assert importlib.import_module("ucm_adapt.vllm.groups") is groups
    assert groups.__name__ == groups.__spec__.name == "ucm_adapt.vllm.planner.groups"


@pytest.mark.parametrize(
    "code",
    [
        "import ucm_adapt.store.config.keys as keys; keys.Honoured",
        "from ucm_adapt.store.config import keys, StoreConfig",
        "from ucm_adapt import binding; binding.make_plan",
        "import ucm_adapt.store; ucm_adapt.store.config.read_file",
        "from ucm_adapt.vllm import groups; groups.Keeps.ALL",
    ],
)
def test_every_form_of_import_works_as_a_programs_first(code):
    run(code)


def test_two_threads_that_import_an_old_path_at_once_both_get_the_whole_module():
    run(
        "import importlib, time; from concurrent.futures import ThreadPoolExecutor\n"
        "def load(delay):\n"
        "    time.sleep(delay)\n"
        "    return importlib.import_module('ucm_adapt.vllm.search').Search\n"
        "assert len(set(ThreadPoolExecutor(4).map(load, [0, 0.005, 0.01, 0.02]))) == 1"
    )


def test_a_newer_module_of_a_moved_package_is_not_run_a_second_time():
    from ucm_adapt.config import syntax

    assert importlib.import_module("ucm_adapt.store.config.syntax") is syntax is config.syntax


def test_a_finder_with_only_the_older_protocol_does_no_harm():
    run(
        "import sys, ucm_adapt, types\n"
        "sys.meta_path.insert(1, types.SimpleNamespace(find_module=lambda *_: None))\n"
        "import ucm_adapt.vllm.planner.groups"
    )


def test_a_module_that_became_a_package_keeps_its_names():
    from ucm_adapt.vllm.planner import Offer, Planner

    assert (Offer, Planner) == (planner.Match, planner.Planner)
    assert Planner.arrive is Planner.add_request


def test_an_old_attribute_reads_and_writes_the_new_one():
    model = groups.Groups([groups.Group(0, 32), groups.Group(1, 48)])
    assert model.span == 96
    with mock.patch.object(model, "span", 7):
        assert model.alignment == 7
    assert model.alignment == 96


def test_an_attribute_that_has_moved_into_another_object_is_followed_there():
    request = RequestState("r", None, None, None, None, LookupState(may_load=True), None)
    request.load_failed = True
    assert request.load.has_failed and request.may_load


def test_an_old_keyword_sets_the_new_argument():
    assert groups.Group(0, 16, keeps=groups.Keeps.STATE).kind is groups.GroupKind.RECURRENT
    given = inputs.Inputs([1], exact=5)
    assert given.save_limit == 5 and pickle.loads(pickle.dumps(given)) == given


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(AttributeError, match=r"'ucm_adapt\.config' has no attribute 'nothing'"):
        config.nothing  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("ucm_adapt.binding.nothing")


def test_a_folder_that_an_upgrade_left_behind_does_not_hide_an_old_path(tmp_path):
    (tmp_path / "binding" / "__pycache__").mkdir(parents=True)
    run(
        f"import ucm_adapt; ucm_adapt.__path__.append({str(tmp_path)!r})\n"
        "from ucm_adapt.binding import make_plan"
    )
