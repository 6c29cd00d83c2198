from collections import Counter

import pytest

from stepbench.errors import BadInput
from stepbench.prune import architectures
from stepbench.prune.shell import exports


def parse(text):
    return architectures.parse(text, "the list")


@pytest.mark.parametrize(
    ("held", "wanted", "kept"),
    [
        ("sm_80 sm_90 sm_90a compute_90", "sm_90", "sm_90,sm_90a"),
        ("sm_80 sm_90 compute_90", "sm_90a", "sm_90"),
        ("sm_80 sm_86 sm_87 sm_90", "sm_89", "sm_86"),
        ("sm_80 sm_86", "sm_87", ""),
        ("sm_86 sm_100", "sm_90", ""),
        ("sm_86 compute_75 compute_86 compute_100", "sm_90", "compute_86"),
        ("sm_100a sm_100f", "sm_103", "sm_100f"),
        ("compute_90a compute_100f", "sm_120", ""),
        ("sm_90 compute_80 compute_90", "compute_90", "compute_90"),
        ("compute_80 compute_90a", "compute_90", "compute_80,compute_90a"),
        # One object merged from two sources, of which only one was built for sm_89.
        ("sm_80 sm_80 sm_86 sm_86 sm_89", "sm_89", "sm_86,sm_89"),
    ],
)
def test_the_nearest_code_that_the_card_runs_is_kept(held, wanted, kept):
    images = Counter(parse(word)[0] for word in held.split())
    assert architectures.join(architectures.needed(images, parse(wanted)[0])) == kept


@pytest.mark.parametrize("text", ["sm_999", "sm_91", "90", "9.0", "sm_80a", "sm_90f", "sm_80,all", "", " , "])
def test_a_bad_list_names_its_source(text):
    with pytest.raises(BadInput, match=r"^the list: "):
        parse(text)


def test_any_usual_separator_will_do():
    assert architectures.join(parse(" compute_80;sm_100, sm_80 sm_80,\r\n")) == "sm_80,sm_100,compute_80"


def test_defaults_hold_only_what_their_cuda_version_supports():
    def numbers(*cuda):
        return {code.number for code in architectures.default(cuda)}

    assert max(numbers(11, 4)) == 86
    assert (min(numbers(12, 4)), max(numbers(12, 4))) == (70, 90)
    assert (min(numbers(13, 0)), max(numbers(13, 0))) == (75, 120)


def test_the_shell_takes_its_argument_then_the_variable_then_the_default(monkeypatch):
    assert "TORCH_CUDA_ARCH_LIST='7.5;8.0;8.6;9.0;10.0;12.0+PTX'" in exports("13.0.2")
    monkeypatch.setenv("CUDA_ARCHITECTURES", "sm_90a")
    assert "TORCH_CUDA_ARCH_LIST=9.0a\n" in exports("13.0.2")
    assert exports("12.4", "sm_70,sm_80,compute_80").splitlines() == [
        "export CUDA_ARCHITECTURES=sm_70,sm_80,compute_80",
        "export TORCH_CUDA_ARCH_LIST='7.0;8.0+PTX'",
        "export CUDAARCHS='70-real;80-real;80-virtual'",
    ]
