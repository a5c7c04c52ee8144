import pytest

from llamakiln.cuda.architectures import Capability, parse_architectures
from llamakiln.cuda.compatibility import images_of, judge, judge_all
from llamakiln.values import Version


def images(architectures, toolkit="13.0", compressed=False):
    parsed = parse_architectures(architectures)
    return images_of(parsed, Version.parse(toolkit), compressed=compressed)


def outcome(built, card, driver="13.0"):
    verdict = judge(built, Capability.parse(card), Version.parse(driver))
    return verdict.cause or verdict.verdict


@pytest.mark.parametrize(
    ("architectures", "card", "expected"),
    [
        ("86-real", "8.9", "native"),
        ("89-real", "8.6", "no-kernel-image"),
        ("86-real", "9.0", "no-kernel-image"),
        ("100-real", "12.0", "no-kernel-image"),
        ("100", "12.0", "jit"),
        ("100a", "10.3", "no-kernel-image"),
        ("100f-real", "10.3", "native"),
        ("100f", "12.0", "no-kernel-image"),
        ("120a", "12.1", "no-kernel-image"),
        ("120f-real", "12.1", "native"),
        ("120f-virtual", "12.1", "jit"),
        ("121f", "12.0", "no-kernel-image"),
        ("90a", "12.0", "no-kernel-image"),
        ("120-virtual", "8.6", "no-kernel-image"),
        ("80-real", "8.7", "no-kernel-image"),
        ("80", "8.7", "jit"),
        ("87-real", "8.9", "no-kernel-image"),
        ("101a-virtual", "11.0", "jit"),
        ("80-real;89-virtual", "8.9", "native"),
    ],
)
def test_which_code_serves_which_card(architectures, card, expected):
    assert outcome(images(architectures), card) == expected


@pytest.mark.parametrize(
    ("built", "driver", "expected"),
    [
        (images("86", "13.3"), "13.2", "native"),
        (images("80-virtual", "13.3"), "13.2", "ptx-too-new"),
        (images("80-virtual", "12.6"), "12.5", "jit"),
        (images("86", "13.0"), "12.9", "driver-too-old"),
        (images("86", "11.8"), "13.0", "native"),
        (images("86", "12.8", compressed=True), "12.2", "driver-too-old"),
        (images("86", "12.8", compressed=True), "12.4", "native"),
        (images("80-virtual", "13.5"), "14.0", "jit"),
        (images("80-virtual", "13.9"), "13.2", "ptx-too-new"),
    ],
)
def test_what_the_driver_can_load(built, driver, expected):
    assert outcome(built, "8.6", driver) == expected


def test_each_container_must_serve_the_card():
    containers = [images("86-real;120a-real"), images("86-real"), images("86-real")]
    verdict = judge_all(containers, Capability(12, 0), Version.of(13, 0))
    assert (verdict.verdict, verdict.served, verdict.containers) == ("partial", 1, 3)
