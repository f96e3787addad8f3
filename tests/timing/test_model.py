"""The model's rules that no published sequence pins down, and its reports."""

import numpy as np
import pytest

import cdnasim
from cdnasim import timing
from cdnasim.timing import Cause, timeline
from tests.timing import snippets
from tests.timing.snippets import BUFFER, lower_waves, times, upper_waves

CHIP = timing.parameters("gfx942")
MFMA = "v_mfma_f32_16x16x16_bf16 a[0:3], v[8:9], v[10:11], a[0:3]"
LOAD, DRAIN = "global_load_dwordx4 v[4:7], v1, s[8:9]", "s_waitcnt vmcnt(0)"
ADVANCE = "s_add_u32 s8, s8, 4096; s_addc_u32 s9, s9, 0"
ROWS = "v_lshlrev_b32 v1, 4, v0; "


def competing(priority):
    vector = f"s_setprio {priority}; s_nop 15; " + times(300, "v_add_f32 v2, v3, v4")
    return lower_waves(times(100, MFMA)) + ";" + upper_waves(vector)


@pytest.fixture(scope="module")
def kernels():
    return snippets.build(
        {
            "nothing": "",
            "same line": ROWS + snippets.loop(f"{LOAD}; {DRAIN}"),
            "new lines": ROWS + snippets.loop(f"{LOAD}; {DRAIN}; {ADVANCE}"),
            "beyond L1": ROWS
            + times(
                2,
                times(40, f"{LOAD}; {ADVANCE}") + "s_sub_u32 s8, s8, 163840; s_subb_u32 s9, s9, 0",
            )
            + f"{DRAIN}; {LOAD}; {DRAIN}",
            "stream": ROWS + snippets.loop(times(16, f"{LOAD}; {ADVANCE}")),
            "stores": ROWS + snippets.loop(f"global_store_dwordx4 v1, v[4:7], s[8:9]; {ADVANCE}"),
            "multiply": ".p2align 5; " + snippets.loop("v_mul_lo_u32 v2, v3, v4;" * 8 + "s_nop 2"),
            "compare": snippets.loop("v_cmp_eq_u32 vcc, 0, v0; s_and_b64 s[20:21], vcc, exec"),
            "equal priority": competing(0),
            "vector first": competing(1),
            "one straggler": f"{upper_waves(times(10, 's_nop 15'))}; s_barrier; {MFMA}",
            "broadcast": "v_mov_b32 v1, 0; ds_read_b32 v2, v1",
            "one bank": "v_lshlrev_b32 v1, 7, v0; ds_read_b32 v2, v1",
            "mixed": ROWS
            + snippets.loop(f"{LOAD}; ds_read_b64 v[2:3], v1; {DRAIN}; {times(4, MFMA)} s_barrier"),
        }
    )


def cycles_spent(run, cause):
    return sum(line.cycles[cause] for line in timing.profile(run).lines.values())


def test_a_load_pays_the_latency_of_the_level_that_has_its_line(kernels):
    alone = timing.Company(busy_units=1)
    hit, miss = (
        snippets.cycles_per_iteration(kernels[x], 1, alone) for x in ("same line", "new lines")
    )
    assert CHIP.l1_latency < hit < CHIP.l1_latency + 50
    assert CHIP.memory_latency < miss < CHIP.memory_latency + 80
    wave = timing.run(snippets.trace(kernels["beyond L1"]), company=alone).waves[0]
    assert CHIP.l2_latency < wave.issued[-2] - wave.issued[-3] < CHIP.l2_latency + 40


@pytest.mark.parametrize(("busy", "sharers"), [(304, 1), (152, 1), (304, 2)])
def test_a_stream_gets_its_share_of_memory_bandwidth(kernels, busy, sharers):
    company = timing.Company(busy, {BUFFER: sharers})
    rate = 16 * 4096 / snippets.cycles_per_iteration(kernels["stream"], 4, company)
    assert rate == pytest.approx(CHIP.memory_rate / busy * sharers, rel=0.01)


def test_a_lone_stream_is_bound_by_the_bytes_that_l1_can_have_in_flight(kernels):
    cycles = snippets.cycles_per_iteration(kernels["stream"], 4, timing.Company(busy_units=1))
    assert 16 * 4096 / cycles == pytest.approx(CHIP.l1_bytes / CHIP.memory_latency, rel=0.05)


def test_a_run_lasts_until_its_stores_have_drained(kernels):
    run = timing.run(snippets.trace(kernels["stores"], waves=4, count=16))
    assert run.cycles > 16 * 4096 * CHIP.compute_units / CHIP.memory_rate
    assert run.cycles > 2 * max(wave.ended[-1] for wave in run.waves)


def test_overrides_apply_to_a_recorded_trace(kernels):
    trace = snippets.trace(kernels["multiply"], count=10)
    fast = timing.parameters("gfx942", integer_multiply_cycles=4)
    assert timing.run(trace).cycles - timing.run(trace, fast).cycles == 10 * 7 * 12


def test_the_scalar_unit_waits_for_a_vector_result(kernels):
    run = timing.run(snippets.trace(kernels["compare"], count=5))
    assert cycles_spent(run, Cause.VECTOR_RESULT) == 5 * (CHIP.vector_to_scalar_cycles - 4)


def test_priority_lets_vector_work_starve_the_matrix_pipe(kernels):
    equal, unequal = (
        timing.run(snippets.trace(kernels[x], 8)).cycles for x in ("equal priority", "vector first")
    )
    assert unequal - equal == pytest.approx(300 * 4, abs=80)


def test_a_barrier_holds_waves_until_the_last_arrives(kernels):
    waves = timing.run(snippets.trace(kernels["one straggler"], 8)).waves
    last_arrival = max(wave.issued[-3] for wave in waves)
    assert {wave.ended[-3] for wave in waves} == {last_arrival + CHIP.barrier_cycles}
    assert last_arrival - waves[0].issued[-3] > 600


@pytest.mark.parametrize(("name", "conflicts"), [("broadcast", 0), ("one bank", 62)])
def test_only_distinct_words_of_a_bank_conflict(kernels, name, conflicts):
    assert timing.profile(timing.run(snippets.trace(kernels[name]))).conflict_cycles == conflicts


def test_workgroups_that_fill_the_lds_run_one_after_another(kernels):
    trace = snippets.trace(kernels["multiply"], waves=4, count=20, workgroups=3)
    assert timing.resident_workgroups(trace, CHIP) == 1
    assert timing.run(trace).cycles > 2.5 * timing.run(trace.only([0])).cycles
    roomy = timing.parameters("gfx942", lds_bytes=1 << 20)
    assert timing.resident_workgroups(trace, roomy) == 2  # by their 256 registers
    assert [wave.start for wave in timing.run(trace, roomy).waves].count(532) == 8


def test_a_workgroup_cannot_move_to_another_xcd():
    chip = timing.parameters("gfx942", compute_units=16)
    assert timing.makespan([10] * 17, chip) == 20
    assert timing.makespan([10, *[0] * 7] * 5, chip) == 30
    assert timing.deal([30] + [10] * 24, chip)[8] == [8, 16, 24]


def test_the_profile_accounts_for_every_cycle_and_byte(kernels):
    run = timing.run(snippets.trace(kernels["mixed"], waves=8, count=6))
    whole, middle = timing.profile(run), run.cycles // 2
    assert (whole.matrix_instructions, whole.matrix_cycles) == (8 * 6 * 4, 8 * 6 * 4 * 16)
    assert (whole.l1_bytes, whole.lds_bytes) == (8 * 6 * 1024, 8 * 6 * 512)
    assert max(whole.idle, key=whole.idle.get) is Cause.VMCNT
    spent = sum(line.cycles.total() for line in whole.lines.values())
    assert spent == sum(wave.ended[-1] - wave.start for wave in run.waves)
    before, after = timing.profile(run, 0, middle), timing.profile(run, middle)
    assert before.matrix_cycles + after.matrix_cycles == whole.matrix_cycles
    assert "s_waitcnt vmcnt(0)" in whole.summary(worst=1)
    assert len(whole.listing().splitlines()) == 1 + len(whole.lines)


def test_times_do_not_depend_on_where_the_host_put_a_buffer(kernels):
    def cycles(offset):
        buffer = cdnasim.Buffer.of(snippets.MEMORY[offset:])
        arguments = np.array([buffer.address, 4, 0, 0], np.uint64).tobytes()
        return timing.run(timing.record(kernels["stream"], arguments, [1], [64], [buffer])).cycles

    assert cycles(0) == cycles(48)


def test_the_timeline_draws_both_waves(kernels, tmp_path):
    run = timing.run(snippets.trace(kernels["mixed"], waves=8, count=6))
    timeline.draw(run, tmp_path / "timeline.svg", 0, run.cycles)
    drawing = (tmp_path / "timeline.svg").read_text()
    assert "wave 1" in drawing and drawing.count("fill: #0072b2") == 2 * 6 * 4


def test_bad_requests_are_named(kernels):
    with pytest.raises(ValueError, match="no such timing parameter: l3_latency"):
        timing.parameters("gfx942", l3_latency=1)
    with pytest.raises(ValueError, match="no timing table for 'gfx90a'"):
        timing.parameters("gfx90a")
    with pytest.raises(ValueError, match="not within the run"):
        timing.profile(timing.run(snippets.trace(kernels["nothing"])), 0, 10**9)
