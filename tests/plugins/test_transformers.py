import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from examples import activations
from tests.support.reference import relative_error
from wavepair.core import site
from wavepair.dispatch import dispatcher
from wavepair.plugins.transformers import patterns

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
IDS = torch.randint(3, 50, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def strict(monkeypatch):
    """Our translation of each call is what runs, in fp32, or the call raises."""
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")


def pair(family, auto=AutoModelForCausalLM, **settings):
    """One small model with sharp attention, under "eager" and under "wavepair"."""
    made = []
    for name in ("eager", "wavepair"):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(
            **SIZES | HEADS | settings, initializer_range=0.3, pad_token_id=0
        )
        made.append(auto.from_config(config, attn_implementation=name).eval())
    return made


DECODERS = {
    "Llama": {},
    "Mistral": {"sliding_window": 4},
    "Gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2},
    "GptOss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}


@pytest.mark.parametrize("mask", [None, LEFT, LEFT.flip(1)], ids=["unpadded", "left", "right"])
@pytest.mark.parametrize("family", [*DECODERS, "Bert", "ModernBert"])
def test_padded_batches(strict, served_by, family, mask):
    tokens = {f"{name}_token_id": 1 for name in ("bos", "eos", "cls", "sep")}
    stock, ours = pair(family, AutoModel, **DECODERS.get(family, {"local_attention": 4, **tokens}))
    with served_by(torch=2):
        out = ours(IDS, attention_mask=mask)[0]
    real = torch.ones_like(IDS).bool() if mask is None else mask.bool()
    assert relative_error(out[real], stock(IDS, attention_mask=mask)[0][real]) < 1e-5


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_packed_documents_do_not_see_each_other(strict, calls, family, use_cache):
    stock, ours = pair(family, **DECODERS[family])
    lengths = [[7, 1, 4], [12]]
    positions = torch.stack([torch.cat(list(map(torch.arange, row))) for row in lengths])
    out = ours(IDS, position_ids=positions, use_cache=use_cache).logits
    assert [(call.varlen, call.batch) for call in calls] == [(True, 4)] * 2
    documents = IDS.flatten().split([7, 1, 4, 12])
    expected = torch.cat([stock(each[None]).logits[0] for each in documents])
    assert relative_error(out.flatten(0, 1), expected) < 1e-5


def test_a_callers_own_mask_outranks_positions_that_restart(served_by):
    """Two contexts share their positions, and a question sees both."""
    stock, ours = pair("Llama")
    stock.set_attn_implementation("sdpa")
    mask = torch.ones(2, 1, 12, 12).tril().bool()
    mask[:, :, 4:8, :4] = False
    given = {"attention_mask": mask, "position_ids": torch.tensor([[*range(4), *range(8)]] * 2)}
    with served_by(framework=2):
        assert torch.equal(ours(IDS, **given).logits, stock(IDS, **given).logits)


@pytest.mark.parametrize("reach", [12, 4], ids=["causal", "banded"])
def test_so_does_one_that_we_can_serve(strict, served_by, reach):
    stock, ours = pair("Llama")
    stock.set_attn_implementation("sdpa")
    mask = torch.ones(2, 1, 12, 12).tril().triu(-reach).bool()
    given = {"attention_mask": mask, "position_ids": torch.arange(12).expand(2, -1) % 6}
    with served_by(torch=2):
        assert relative_error(ours(IDS, **given).logits, stock(IDS, **given).logits) < 1e-5


@pytest.mark.parametrize("before", [0, 1, 2])
def test_padding_around_packed_documents(served_by, before):
    stock, ours = pair("Llama")
    positions = torch.tensor([[0] * before + [*range(6), *range(4)] + [0] * (2 - before)])
    real = torch.tensor([[0] * before + [1] * 10 + [0] * (2 - before)]).bool()
    with served_by(framework=2):
        out = ours(IDS[:1], attention_mask=real, position_ids=positions).logits
    expected = torch.cat([stock(each[None]).logits[0] for each in IDS[:1][real].split([6, 4])])
    assert relative_error(out[real], expected) < 1e-5


def test_padding_within_a_prompt_does_not_split_it(strict):
    stock, ours = pair("Llama")
    real = LEFT * (torch.arange(12) != 8)
    given = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1) * real}
    out, expected = (model(IDS, **given).logits[real.bool()] for model in (ours, stock))
    assert relative_error(out, expected) < 1e-5


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_marked_by_their_starts(strict, use_cache, compiles):
    stock, ours = pair("Llama")
    torch.compiler.reset()  # models share code, and so its limit on recompiles
    ours = torch.compile(ours, backend="eager") if compiles else ours
    out = ours(IDS[:1], cu_seq_lens_q=torch.tensor([0, 7, 12]), use_cache=use_cache).logits
    expected = torch.cat([stock(each).logits for each in IDS[:1].split([7, 5], 1)], 1)
    assert relative_error(out, expected) < 1e-5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_generate(strict, served_by, family, cache):
    options = {"attention_mask": LEFT, "cache_implementation": cache, "do_sample": False}
    options |= {"min_new_tokens": 4, "max_new_tokens": 4}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    stock, ours = pair(family, **DECODERS[family])
    with served_by(torch=8):
        found = ours.generate(IDS, **options)
    expected = stock.generate(IDS, **options)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-5


def test_unforced_a_prefill_is_ours_and_decode_is_sdpas(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    ours = pair("Llama", head_dim=128)[1].bfloat16()
    options = {"attention_mask": LEFT, "min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    with served_by(hip=2, framework=4):
        assert ours.generate(IDS, **options).shape == (2, 15)


def test_a_prefill_after_cached_tokens(strict):
    stock, ours = pair("Llama")
    cache = ours(IDS[:, :7], attention_mask=LEFT[:, :7]).past_key_values
    out = ours(IDS[:, 7:], attention_mask=LEFT, past_key_values=cache).logits
    assert relative_error(out, stock(IDS, attention_mask=LEFT).logits[:, 7:]) < 1e-5


def test_a_callers_own_mask_is_read_again_in_each_pass(strict, monkeypatch, served_by):
    stock, ours = pair("Llama")
    stock.set_attn_implementation("sdpa")
    with torch.inference_mode():  # whose tensors do not count their writes
        mask = torch.ones(2, 1, 12, 12).tril().bool()
        ours(IDS, attention_mask=mask)
        mask[0, 0, 9, 2] = False
        monkeypatch.delenv("WAVEPAIR_PATH")
        with served_by(framework=2):
            out = ours(IDS, attention_mask=mask).logits
        assert torch.equal(out, stock(IDS, attention_mask=mask).logits)


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_is_never_a_near_miss(seed):
    mask = torch.ones(2, 9, 9).tril().triu(-3).bool()
    assert patterns.find(mask).window == (3, 0)
    row = 3 + seed
    mask[seed % 2, row, row - seed] = False
    assert patterns.find(mask) is None


def test_training_goes_to_sdpa(served_by):
    _, ours = pair("Llama")
    with torch.enable_grad(), served_by(framework=2):
        ours(IDS, labels=IDS).loss.backward()
    assert ours.model.layers[0].self_attn.q_proj.weight.grad.any()


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises(ValueError, match="BloomModel cannot take attn_implementation='wavepair'"):
        AutoModel.from_config(transformers.BloomConfig(**SIZES), attn_implementation="wavepair")


def test_each_layer_has_its_own_name_and_precision(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=1,layer=7")
    asked, refusal = {}, dispatcher.refusal

    def note(route):
        asked[site.current().layer] = route.asked.precision.name
        return refusal(route)

    monkeypatch.setattr(dispatcher, "refusal", note)
    for model in pair("Llama"):
        model.set_attn_implementation("wavepair_int8")
        model(IDS)
    assert list(asked.values()) == ["int8", "native"] * 2
    assert "layer=7 goes past the last layer" in caplog.text


@pytest.mark.slow
def test_it_compiles_whole(strict, served_by):
    stock, ours = pair("Llama")
    mask = torch.ones(2, 1, 1, 12).bool()
    torch.compiler.reset()
    with served_by(torch=2):
        out = torch.compile(ours, fullgraph=True, backend="eager")(IDS, attention_mask=mask).logits
    assert relative_error(out, stock(IDS, attention_mask=0.0 * mask).logits) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_smollm2_on_a_left_padded_batch(monkeypatch, served_by, arch):
    """Its first 4 layers. Ours lies as near to fp32 as SDPA's bf16 does."""
    tokenizer = AutoTokenizer.from_pretrained(activations.MODEL, padding_side="left")
    text = activations.PASSAGE.read_text(encoding="utf-8")
    batch = tokenizer([text[:300], text[300:420]], padding=True, return_tensors="pt")
    real = batch.attention_mask.bool()

    def run(name, dtype):
        model = AutoModel.from_pretrained(activations.MODEL, dtype=dtype, attn_implementation=name)
        model.layers = model.layers[:4]
        return model(**batch)[0][real]

    exact = run("sdpa", torch.float32)
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    with served_by(hip=4):
        ours, stock = (relative_error(run(x, torch.bfloat16), exact) for x in ("wavepair", "sdpa"))
    assert not real.all() and ours < 1.25 * stock < 0.03
