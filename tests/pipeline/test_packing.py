"""``pack`` and ``unbatch``, beside what plain Python makes of the same documents."""

import json
import runpy
from collections import Counter

import numpy as np
import pytest
from conftest import ROOT
from packing_cases import (
    STEP,
    check_resuming,
    documents,
    in_file,
    in_memory,
    in_turn,
    listed,
    run_ranks,
    tokens_in,
)

import mploader as ml
from mploader.columns.slices import LazySlices
from mploader.engine import tasks
from mploader.pipeline import packing

DOCS = documents(300)
EVERY_TOKEN = sorted(np.concatenate(DOCS).tolist())
MODES = [{"drop_remainder": False}, {"split": False, "too_long": "split", "buffer_size": 6}]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(packing, "_JOINED_AT_ONCE", 150)
    ml.config.set_seed(3)
    ml.config.set_executor("inline")


@pytest.fixture(params=["memory", "file", "filtered"])
def source(request, tmp_path):
    """Lengths that are computed, that an index has, and of a stream."""
    if request.param == "file":
        return lambda **options: in_file(DOCS, tmp_path / "docs.bin", **options)
    if request.param == "filtered":
        return lambda **options: in_memory(DOCS, **options).filter(len)
    return lambda **options: in_memory(DOCS, **options)


def ids_of(tokens):
    """The positions and segments that a row's tokens imply."""
    positions, segments = [], []
    for at, token in enumerate(tokens):
        goes_on = at and token == tokens[at - 1] + bool(token)
        positions.append(positions[-1] + 1 if goes_on else 0)
        segments.append(token and (segments[-1] if at else 0) + (not goes_on))
    return [positions, segments]


@pytest.mark.parametrize("length", [1, 16, 100])
def test_documents_are_joined_and_cut(source, length):
    joined = tokens_in(source())
    rows = [joined[start : start + length] for start in range(0, len(joined), length)]
    rows[-1] += [0] * (length - len(rows[-1]))
    expected = [[row, *ids_of(row)] for row in rows]
    assert listed(source().pack(length, drop_remainder=False)) == expected
    assert listed(source().pack(length)) == expected[: len(joined) // length]
    assert len(source().pack(length)) == len(joined) // length


def test_whole_documents_stay_whole(source):
    rows = listed(source().pack(50, split=False, buffer_size=8))
    assert sorted(tokens_in(rows)) == EVERY_TOKEN
    for tokens, *ids in rows:
        assert ids == ids_of(tokens)
        lengths = Counter(token // STEP for token in tokens if token)
        assert all(count == len(DOCS[number]) for number, count in lengths.items())


@pytest.mark.parametrize("typical", [20, 400])
def test_best_fit_wastes_under_two_percent_on_long_tailed_lengths(tmp_path, typical):
    sizes = np.random.default_rng(0).lognormal(np.log(typical), 1.2, 1_200_000 // typical)
    docs = [np.ones(int(size) + 1, np.int32) for size in sizes]
    rows = in_file(docs, tmp_path / "ones.bin").pack(2048, split=False, too_long="split")
    tokens = np.concatenate([tokens for tokens, _, _ in rows.batch(64)])
    assert tokens.sum() == sum(map(len, docs))
    assert tokens.mean() > 0.98


def test_a_document_that_is_too_long(source):
    with pytest.raises(ValueError, match=r"(?s)does not fit a row of 30.*in pack, row \d+"):
        listed(source().pack(30, split=False))
    rows = listed(source().pack(30, split=False, too_long="truncated"))
    assert sorted(tokens_in(rows)) == [token for token in EVERY_TOKEN if token % STEP <= 30]


def test_other_columns_stay_aligned():
    def chat():
        for number, doc in enumerate(DOCS):
            yield number, doc.tolist(), (doc % 3 == 0).tolist(), np.stack([doc, -doc], 1), "text"

    rows = ml.GeneratorDataset(chat, ["id", "input_ids", "mask", "pairs", "note"])
    kept = rows.project(["id", "input_ids", "mask", "pairs"])
    packed = kept.pack(64, split=False, pad_value={"id": -100}).batch(3)
    seen = []
    for number, tokens, mask, pairs, _, segments in packed:
        assert mask.dtype == bool
        np.testing.assert_array_equal(number, np.where(segments, tokens // STEP, -100))
        np.testing.assert_array_equal(mask, (tokens % 3 == 0) & (segments > 0))
        np.testing.assert_array_equal(pairs, np.stack([tokens, -tokens], -1))
        seen += tokens[segments > 0].tolist()
    assert sorted(seen) == EVERY_TOKEN
    with pytest.raises(ValueError, match="'note' does not hold numbers"):
        listed(rows.pack(64))
    with pytest.raises(ValueError, match=r"'mask' has \d+ item\(s\), where 'input_ids' has"):
        listed(kept.map(lambda mask: mask[1:], "mask").pack(64))


def test_cumulative_lengths_are_those_of_each_batch():
    names = ["position_ids", "cu_seqlens", "max_seqlen"]
    batches = in_memory(DOCS).pack(50, split=False).batch(7)
    batches = batches.map(ml.text.CumulativeLengths(), "position_ids", names)
    for batch in batches.create_dict_iterator():
        runs = [n for row in batch["segment_ids"] for n in Counter(row.tolist()).values()]
        assert batch["cu_seqlens"].tolist() == [0, *np.cumsum(runs)]
        assert (batch["cu_seqlens"].dtype, batch["max_seqlen"]) == (np.int32, max(runs))


@pytest.mark.parametrize("mode", MODES)
def test_workers_json_and_a_cache_change_nothing(source, mode):
    expected = listed(source().pack(32, **mode).batch(4))
    assert listed(source().cache().pack(32, **mode).batch(4)) == expected
    ml.config.set_executor("processes")
    assert listed(source(num_parallel_workers=3).pack(32, **mode).batch(4)) == expected


def test_it_is_saved_as_json(tmp_path):
    parts = [in_file(DOCS, tmp_path / "docs.bin") for _ in range(2)]
    rows = ml.mix(parts, [1, 2], schedule={50: [2, 1]}).pack(32, pad_value={"tokens": 1})
    rows = rows.batch_by_size(100).unbatch().jagged_batch(3, ["tokens"], output_column="lists")
    loaded = ml.deserialize(json.loads(json.dumps(ml.serialize(rows))))
    assert ml.compare(loaded, rows)
    assert listed(loaded) == listed(rows)


@pytest.mark.parametrize("mode", MODES)
def test_resuming_is_exact(source, mode):
    check_resuming(lambda: source().pack(32, **mode).batch(2), [1, 5, 60])
    check_resuming(lambda: source().pack(32, **mode).shuffle(9).repeat(2), [3, 190, 250])


@pytest.mark.parametrize("mode", MODES)
def test_resuming_computes_no_document_that_was_delivered(mode):
    calls = []

    def build(*_):
        rows = in_memory(DOCS).map(lambda doc: (calls.append(doc), doc)[1])
        return rows.pack(32, **mode).batch(2)

    _, (state,) = run_ranks(build, 1, None, 70)
    calls.clear()
    (rest,), _ = run_ranks(build, 1, state)
    computed = sorted(doc[0] // STEP for doc in calls if len(doc))
    assert computed == sorted({token // STEP for token in tokens_in(rest)})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_ranks_divide_the_rows_and_may_change_in_number(source, mode, remainder):
    def build(world, rank):
        return source().pack(32, **mode).shard(world, rank, remainder).batch(2)

    def rows_of(ranks):
        assert len({len(batches) for batches in ranks}) == 1
        return in_turn([[row for batch in batches for row in batch[0]] for batches in ranks])

    whole, rows, state = rows_of(run_ranks(build, 1)[0]), [], None
    for world, steps in [(2, 9), (3, 4), (3, 2), (5, 0), (1, 3), (4, None)]:
        given, states = run_ranks(build, world, state, steps)
        rows, state = rows + rows_of(given), states[-1]
    assert rows[: len(whole)] == whole[: len(rows)]
    assert 0 <= (len(rows) - len(whole)) * (1 if remainder == "pad" else -1) < 4


def test_ranks_may_change_in_a_later_pass_of_a_repeat(source):
    def build(world, rank):
        return source().pack(128).shard(world, rank, "exact").repeat(3)

    whole, rows, state = run_ranks(build, 1)[0][0], [], None
    length = len(whole) // 3
    for world, steps in [(1, length + 3), (2, 4), (3, 2), (1, None)]:
        given, states = run_ranks(build, world, state, steps)
        rows, state = rows + in_turn(given), states[0]
    assert rows == whole


def test_a_rank_reads_only_its_own_tokens_from_an_indexed_file(tmp_path, monkeypatch):
    read, original = [], LazySlices.values
    rows = in_file(DOCS, tmp_path / "docs.bin").pack(32).shard(4, 1).batch(2)
    monkeypatch.setattr(LazySlices, "values", lambda self: read.append(original(self)) or read[-1])
    assert len(rows) == -(-(len(EVERY_TOKEN) // 32) // 8)
    assert not read
    assert tokens_in(listed(rows)) == np.concatenate(read).tolist()


ENDLESS = {
    "repeat first": lambda rows, world, rank: rows.repeat().shard(world, rank),
    "shard first": lambda rows, world, rank: rows.shard(world, rank).repeat(),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ENDLESS)
@pytest.mark.parametrize("task_rows", [1, 1000])
def test_endless_ranks_pack_their_own_documents_and_lose_none(
    source, mode, order, task_rows, monkeypatch
):
    monkeypatch.setattr(tasks, "_MOST_POSITIONS", task_rows)  # as on a slow or a fast machine

    def build(world, rank):
        return ENDLESS[order](source(), world, rank).pack(32, **mode).shuffle(3).batch(2)

    tokens, states = [], None
    for world, steps in [(2, 7), (3, 4), (3, 2), (4, 1), (2, 2)]:
        given, states = run_ranks(build, world, states, steps)
        tokens += tokens_in(in_turn(given))
    assert len(tokens) == len(set(tokens))
    with pytest.raises(ValueError, match="a list of all the ranks' states"):
        run_ranks(build, 3, states[0])
    (later,), _ = run_ranks(build, 1, states, 90)
    counts = Counter(tokens + tokens_in(later))
    assert sorted(counts) == EVERY_TOKEN
    assert max(counts.values()) == 2


def test_other_ranks_resume_a_filtered_endless_stream_without_reading_it_again():
    calls = []

    def build(world, rank):
        rows = in_memory(DOCS).filter(lambda doc: calls.append(doc) or True).repeat()
        return rows.shard(world, rank).pack(50, split=False, buffer_size=6).batch(2)

    _, states = run_ranks(build, 2, None, 100)
    calls.clear()
    (batches,), _ = run_ranks(build, 1, states, 1)
    assert batches
    assert len(calls) <= 2 * len(DOCS)  # of the three passes that were delivered


def test_only_an_endless_pipeline_may_filter_or_pack_after_shard():
    rows = ml.NumpySlicesDataset({"n": range(100)}, shuffle=False)
    kept = rows.repeat().shard(2, 0).filter(lambda n: n % 3 > 0)
    assert listed(kept.batch(4).take(1)) == [[[2, 4, 8, 10]]]
    for finite in (in_memory(DOCS), in_memory(DOCS).repeat().take(500)):
        with pytest.raises(ValueError, match="Pack comes after sharding"):
            listed(finite.shard(2, 0).pack(8))


def test_a_bad_document_is_passed_over():
    ml.config.set_error_samples_mode("skip")
    rows = in_memory(DOCS).map(lambda doc: doc if len(doc) != 7 else 1 / 0)
    kept = [token for token in EVERY_TOKEN if len(DOCS[token // STEP]) != 7]
    assert sorted(tokens_in(rows.pack(32, drop_remainder=False))) == kept


def test_unbatch_undoes_batch():
    def rows():
        table = {"n": np.arange(500), "pair": np.arange(1000).reshape(500, 2)}
        named = ml.NumpySlicesDataset(table | {"word": [f"w{n}" for n in range(500)]})
        return named.map(lambda n: {"n": n, "twice": [n, n]}, "n")

    assert listed(rows().batch(7).unbatch()) == listed(rows())
    assert not rows().batch(7).unbatch().is_batched()
    check_resuming(lambda: rows().batch(7).unbatch().batch(3), [1, 100])
    assert tokens_in(in_memory(DOCS).unbatch()) == tokens_in(in_memory(DOCS))
    with pytest.raises(ValueError, match="'n' is a dict whose values have no axis"):
        listed(rows().unbatch())


def test_the_gpt_example_learns_from_its_batches(tmp_path):
    torch = pytest.importorskip("torch")
    example = runpy.run_path(str(ROOT / "examples/pretrain_gpt.py"))
    example["make_up_corpora"](tmp_path)
    tokenizer = ml.text.Tokenizer(tmp_path, eos_token=example["EOS"])
    batches = example["make_batches"](tmp_path, tokenizer).take(12)
    torch.manual_seed(0)
    model, losses = example["GPT"](len(tokenizer)), []
    for batch in batches.create_tuple_iterator(output_numpy=False):
        model.zero_grad()
        (loss := model(*batch)).backward()
        for weights in model.parameters():
            weights.data -= 0.3 * weights.grad
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("mode", ["skip", "replace"])
def test_ranks_of_a_packed_mix_stay_in_step_past_bad_documents(source, tmp_path, mode):
    ml.config.set_error_samples_mode(mode)
    broken = source().map(lambda doc: doc if len(doc) != 7 else 1 / 0)
    for first in (source(), broken):
        rows = ml.mix([first, in_file(documents(90, first=500), tmp_path / "other.bin")]).pack(32)
        ranks = [listed(rows.shard(2, rank).batch(2)) for rank in range(2)]
        assert len(ranks[0]) == len(ranks[1])
        seen = set(tokens_in(in_turn(ranks)))
        lost = [t for t in EVERY_TOKEN if t not in seen and len(DOCS[t // STEP]) != 7]
        assert len(lost) < 32


def test_a_split_that_would_part_a_document_says_so():
    for rows in in_memory(DOCS).pack(4), in_memory(DOCS).unbatch():
        with pytest.raises(ValueError, match=r"pack or unbatch has cut rows .* Split first"):
            rows.split([0.5, 0.5])
