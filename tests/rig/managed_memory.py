"""What managed and pinned memory cost, and what happens to them on a small card or a lost one.

The clients are the helpers in tests/cuda/managed_memory.cu.
"""

import os
import re
import signal
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from .cases import USERFAULTFD_LIMITS, Case, Failed, Skipped, checked_output
from .costs import MIB, expect_between
from .processes import Process, eventually
from .product import RELEASE_S, ask, expect, only_worker, own_server, wait_until_holding
from .targets import Target
from .toolkits import run_tool

KIB = 1 << 10
BLOCK = 64 * KIB
# The size of the memory in the helper `steps`.
SIZE = 16 * MIB
# What a step may move besides memory.
CALLS = 2 * KIB
# This is the default where memory can be paged, and across a network.
ON_CARD = {"OUTBOARD_MANAGED_MEMORY": "card"}

# The least and the most bytes that one step sends, and that it receives.
Budget = tuple[tuple[int, int], tuple[int, int]]
NOTHING = (0, CALLS)
ONE_BLOCK = (BLOCK, BLOCK + CALLS)
WHOLE = (SIZE, SIZE + SIZE // 100)
WITH_PAGING: dict[str, Budget] = {
    "sweep": (NOTHING, NOTHING),
    "peek": (NOTHING, ONE_BLOCK),
    "beside": (NOTHING, NOTHING),
    "pinned_word": (NOTHING, ONE_BLOCK),
    "untouched": (NOTHING, ONE_BLOCK),
    # The host overwrites every byte, but a page has to be there before its first store.
    "refill": (WHOLE, (SIZE, 2 * WHOLE[1])),
    "prefetch": (NOTHING, (4 * MIB, 8 * MIB + 8 * CALLS)),
}
WITHOUT_PAGING: dict[str, Budget] = WITH_PAGING | {
    "sweep": (NOTHING, WHOLE),
    "peek": (NOTHING, WHOLE),
    "refill": (WHOLE, WHOLE),
    "prefetch": (NOTHING, WHOLE),
}


def cases(program: Path) -> list[Case]:
    checks = [
        advice_moves_memory_off_the_card_and_back,
        more_than_the_card_holds,
        a_setting_chooses_between_card_and_host,
        a_page_that_is_lost_ends_the_program_with_one_line,
        a_fault_never_leaves_wrong_values,
        managed_memory_is_swapped_like_the_rest,
        swapping_copies_only_what_has_changed,
    ]
    found = {check.__name__: partial(check, str(program)) for check in checks}
    for limit in "", *USERFAULTFD_LIMITS:
        name = f"bytes_follow_what_is_touched{limit and '_' + limit}"
        found[name] = partial(bytes_follow_what_is_touched, str(program), limit)
    # This one makes thousands of calls that take the driver's lock, which each starting process holds for long.
    alone = {more_than_the_card_holds.__name__: {"alone"}}
    return [
        Case(f"managed_memory.{name}", run, frozenset({"outboard", *alone.get(name, ())}))
        for name, run in found.items()
    ]


def need_paging(target: Target) -> None:
    assert target.server
    report = run_tool([target.server.outboard, "doctor", "--server", target.address], target.server.env)
    if "when a program touches" not in report:
        raise Skipped("this machine does not let programs page managed memory")


def moved_bytes(program: str, target: Target, limit: str, step: str, rounds: int) -> list[int]:
    output = checked_output(target, [program, "steps", step, str(rounds)], ["--stats"], {"USERFAULTFD": limit})
    return [int(re.findall(rf"{name}_bytes=(\d+)", output)[0]) for name in ("sent", "received")]


def bytes_follow_what_is_touched(program: str, limit: str, target: Target) -> str:
    """The bytes of each step are the difference between a run with more steps and one with fewer."""
    if not limit:
        need_paging(target)
    rounds = 2
    with own_server(target) as (server, target):
        # This fills the caches of code and of remembered answers, so that the other runs start alike.
        for step in "untouched", "sweep":
            moved_bytes(program, target, limit, step, 0)
            eventually(lambda: not ask(server, "ps")["sessions"], RELEASE_S)
        for step, budget in (WITHOUT_PAGING if limit else WITH_PAGING).items():
            few, many = (moved_bytes(program, target, limit, step, count) for count in (0, rounds))
            if step == "refill":
                # The client looks for stores while kernels run. A pass that outlasts its kernel can find some of the
                # next refill, and sends those as records of lines, which are a seventh larger than whole blocks.
                many = min(many, *(moved_bytes(program, target, limit, step, rounds) for _ in range(2)))
            is_shared = target.link == "unix" and (step == "pinned_word" or bool(limit))
            if is_shared:
                budget = NOTHING, NOTHING
            for way, before, after, (least, most) in zip(("sent", "received"), few, many, budget, strict=True):
                expect_between(f"bytes {way} for {step}", (after - before) / rounds, least - CALLS, most)
            # Beside the memory there is the program's code.
            if step == "sweep" and not is_shared:
                expect_between("bytes sent for the first sweep", few[0], SIZE, WHOLE[1] + 256 * KIB)
            if step == "untouched" and not is_shared:
                expect_between("bytes of memory that is hardly touched", sum(few), BLOCK, BLOCK + 256 * KIB)
    return ""


def advice_moves_memory_off_the_card_and_back(program: str, target: Target) -> str:
    with own_server(target, flags=["--gpu-memory", "4G"]) as (_, target):
        return checked_output(target, [program, "advice_moves_memory_off_the_card_and_back"], [], ON_CARD)


def more_than_the_card_holds(program: str, target: Target) -> str:
    # A real card also has to hold a context.
    card_mib = "2048" if target.way == "gpu" else "256"
    with own_server(target, flags=["--gpu-memory", f"{card_mib}M"]) as (_, target):
        return checked_output(target, [program, "more_than_the_card_holds", card_mib], [], ON_CARD)


def a_setting_chooses_between_card_and_host(program: str, target: Target) -> str:
    env = {"OUTBOARD_MANAGED_MEMORY": "host"}
    output = checked_output(target, [program, "steps", "peek", "2"], ["--stats"], env)
    if target.link == "unix":
        sent_bytes = int(re.findall(r"sent_bytes=(\d+)", output)[0])
        expect_between("bytes sent for pages that are shared", sent_bytes, 0, MIB)
    for value, lines in (" Card", 0), ("gpu", 1):
        env = {"OUTBOARD_MANAGED_MEMORY": value, "USERFAULTFD": "forbidden"}
        output = checked_output(target, [program, "steps", "peek", "0"], ["--stats"], env)
        expect(f"lines about the value {value!r}", output.count("set it to card or host"), lines)
        received_bytes = int(re.findall(r"received_bytes=(\d+)", output)[0])
        expect(f"memory moves with the value {value!r}", received_bytes >= SIZE, not lines or target.link == "tls")
    return ""


def a_page_that_is_lost_ends_the_program_with_one_line(program: str, target: Target) -> str:
    need_paging(target)
    with own_server(target) as (server, target), target.start([program, "touch_after_signal"], [], {}) as client:
        pid = wait_until_holding(client, target)
        os.kill(only_worker(server), signal.SIGKILL)
        os.kill(pid, signal.SIGUSR1)
        expect("the program's status", client.wait(target.timeout_s), 1)
        output = client.output()
    expect(f"lines that name the loss, in {output!r}", output.count("managed memory that was lost"), 1)
    expect(f"values read, in {output!r}", output.count("read "), 0)
    return ""


def a_fault_never_leaves_wrong_values(program: str, target: Target) -> str:
    """After a kernel's fault, a page is either right or lost."""
    with target.start([program, "touch_after_fault"], [], {}) as client:
        outcome = client.wait(target.timeout_s), client.output()
    if not any(status == outcome[0] and text in outcome[1] for status, text in ((0, "read 5\n"), (1, "was lost"))):
        raise Failed(f"expected the right value or a line about its loss, got {outcome}")
    return ""


def take_turns(program: str, target: Target, kind: str, turns: int) -> str:
    """Has two programs that do not fit together take turns. Returns the server's log."""
    card, size = ("8G", "5000") if target.way == "gpu" else ("128M", "80")
    patient = replace(target, timeout_s=2 * target.timeout_s)
    with ExitStack() as stack:
        server, target = stack.enter_context(own_server(patient, {"OUTBOARD_LOG": "debug"}, ["--gpu-memory", card]))
        clients: list[tuple[Process, int]] = []
        for _ in range(2):
            client = stack.enter_context(target.start([program, "hold_weights", kind, size, str(turns)], [], ON_CARD))
            clients.append((client, wait_until_holding(client, target)))
        for turn in range(1, turns + 1):
            for client, pid in clients:
                os.kill(pid, signal.SIGUSR1)
                if not eventually(partial(has_taken_turn, client, turn), target.timeout_s):
                    raise Failed(f"no end of turn {turn}:\n{client.output()}")
        for client, _ in clients:
            expect(f"a program's status, after {client.output()!r}", client.wait(target.timeout_s), 0)
        return server.process.output()


def has_taken_turn(client: Process, turn: int) -> bool:
    return client.output().count("holding") > turn or client.wait(0) is not None


def swapped_bytes(log: str) -> tuple[int, int]:
    """How much has been copied off the card, and how much has left it without a copy."""
    counts = re.findall(r"copied (\d+) bytes off the card, and (\d+) were unchanged", log)
    return sum(int(copied) for copied, _ in counts), sum(int(unchanged) for _, unchanged in counts)


def managed_memory_is_swapped_like_the_rest(program: str, target: Target) -> str:
    copied, _ = swapped_bytes(take_turns(program, target, "managed", 2))
    expect_between("bytes copied off the card", copied, 32 * MIB, 10_000 * MIB)
    return ""


def swapping_copies_only_what_has_changed(program: str, target: Target) -> str:
    few, many = (swapped_bytes(take_turns(program, target, "device", turns)) for turns in (2, 5))
    # Each of the six further switches may meet the one word that has changed, which has its slot of 2 MiB copied.
    expect_between("bytes copied in further switches", many[0] - few[0], -few[0] / 4, few[0] / 4 + 6 * 2 * MIB)
    expect_between("bytes left out in further switches", many[1] - few[1], 2 * few[0], 8 * few[0])
    return ""
