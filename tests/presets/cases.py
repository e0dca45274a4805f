"""Tiny models, each with the role of every matrix. A name here is a glob over a name's end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import peft
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.examples.test_demo import byte_model
from tests.presets import handmade


def tokens():
    return torch.randint(3, 32, (4, 8), generator=torch.Generator().manual_seed(1))


def labelled(model):
    return model(input_ids=tokens(), labels=tokens()).loss


def classified(model):
    return model(input_ids=tokens(), labels=torch.tensor([0, 1, 1, 0])).loss


def regressed(model):
    return (model(input_ids=tokens())[0][..., 0] - tokens() % 2).square().mean()


def pictured(model):
    images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    return model(pixel_values=images, labels=torch.tensor([0, 1, 1, 0])).loss


def plain(model):
    return F.cross_entropy(model(tokens()).flatten(0, 1), tokens().roll(1, 1).flatten())


@dataclass
class Case:
    make: Callable
    loss: Callable
    # Muon's, each whole and with its outputs first.
    hidden: str
    # AdamW's at the lower rate: heads, input projections and routers.
    outer: str = ""
    # AdamW's with the vectors.
    tables: str = ""
    # Muon's, with their (rows, transposed).
    views: dict = field(default_factory=dict)
    adapters: str = ""


def built(kind, **config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return lambda: kind(kind.config_class(**(sizes | ids | config)))


def with_lora(make, **config):
    return lambda: peft.get_peft_model(make(), peft.LoraConfig(r=4, **config))


GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
ATTENTION = "q_proj.weight k_proj.weight v_proj.weight o_proj.weight"
MLP = "gate_proj.weight up_proj.weight down_proj.weight"
EXPERTS = {**GROUPED, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
T5 = {"d_kv": 8, "d_ff": 64, "decoder_start_token_id": 0}

gpt2 = Case(
    built(hf.GPT2LMHeadModel, n_positions=16),
    labelled,
    hidden="",
    outer="wte.weight",
    tables="wpe.weight",
    views={"c_attn.weight": (3, True), "c_fc.weight": (1, True), "c_proj.weight": (1, True)},
)
llama = Case(
    built(hf.LlamaForCausalLM, **GROUPED),
    labelled,
    hidden=f"{ATTENTION} {MLP}",
    outer="lm_head.weight",
    tables="embed_tokens.weight",
)
bert = Case(
    built(hf.BertForMaskedLM, intermediate_size=64),
    labelled,
    hidden="query.weight key.weight value.weight output.dense.weight intermediate.dense.weight",
    outer="word_embeddings.weight transform.dense.weight",
    tables="position_embeddings.weight token_type_embeddings.weight",
)
t5 = Case(
    built(hf.T5ForConditionalGeneration, **T5),
    labelled,
    hidden="q.weight k.weight v.weight o.weight wi.weight wo.weight",
    outer="shared.weight",
    tables="relative_attention_bias.weight",
)
demo = Case(
    lambda: byte_model.ByteModel(32, depth=2),
    plain,
    hidden="out.weight mlp.1.weight mlp.3.weight",
    outer="head.1.weight",
    tables="byte.weight position.weight",
    views={"qkv.weight": (3, False)},
)
mixture = Case(
    lambda: handmade.Language(handmade.Mixture),
    plain,
    hidden="b.weight d.?.?.weight",
    outer="z.0.weight z.2.weight c.weight v",
    tables="x.weight",
    views={"a.weight": (3, False)},
)


def megatron(make, rows, embedding="word_embeddings.weight"):
    hidden = "dense.weight dense_h_to_4h.weight dense_4h_to_h.weight"
    views = {"query_key_value.weight": (rows, False)}
    return Case(make, regressed, hidden, tables=embedding, views=views)


def hand_lora(lora, inner, factors):
    return replace(
        mixture,
        make=lambda: handmade.adapted(lora),
        hidden=f"b.weight d.?.?.{inner}",
        views={f"a.{inner}": (3, False)},
        adapters=factors,
    )


CASES = {
    "gpt2": gpt2,
    "gpt2 backbone": replace(
        gpt2, make=built(hf.GPT2Model), loss=regressed, outer="", tables="wte.weight wpe.weight"
    ),
    "gpt2 cross attention": replace(
        gpt2,
        make=built(hf.GPT2LMHeadModel, add_cross_attention=True),
        views={
            "attn.c_attn.weight": (3, True),
            "crossattention.c_attn.weight": (2, True),
            **dict.fromkeys(["q_attn.weight", "c_fc.weight", "c_proj.weight"], (1, True)),
        },
    ),
    "llama": llama,
    "llama tied, one layer": replace(
        llama,
        make=built(hf.LlamaForCausalLM, **GROUPED, tie_word_embeddings=True, num_hidden_layers=1),
        outer="embed_tokens.weight",
        tables="",
    ),
    "llama backbone": replace(
        llama, make=built(hf.LlamaModel, **GROUPED), loss=regressed, outer=""
    ),
    "llama classifier": replace(
        llama,
        make=built(hf.LlamaForSequenceClassification, **GROUPED),
        loss=classified,
        outer="score.weight",
    ),
    "qwen2 experts": replace(
        llama,
        make=built(hf.Qwen2MoeForCausalLM, **EXPERTS, shared_expert_intermediate_size=24),
        hidden=f"{ATTENTION} {MLP} experts.down_proj",
        outer="lm_head.weight mlp.gate.weight shared_expert_gate.weight",
        views={"experts.gate_up_proj": (2, False)},
    ),
    "qwen3 experts": replace(
        llama,
        make=built(hf.Qwen3MoeForCausalLM, **EXPERTS, head_dim=16),
        hidden=f"{ATTENTION} experts.down_proj",
        outer="lm_head.weight mlp.gate.weight",
        views={"experts.gate_up_proj": (2, False)},
    ),
    "gpt-oss": Case(
        built(hf.GptOssForCausalLM, **LOCAL_EXPERTS),
        labelled,
        hidden=ATTENTION,
        outer="lm_head.weight router.weight",
        tables="embed_tokens.weight gate_up_proj_bias down_proj_bias",
        views={"gate_up_proj": ((1, 1), True), "down_proj": (1, True)},
    ),
    "phi3": replace(
        llama,
        make=built(hf.Phi3ForCausalLM, **GROUPED),
        hidden="o_proj.weight down_proj.weight",
        views={"qkv_proj.weight": ((32, 16, 16), False), "gate_up_proj.weight": (2, False)},
    ),
    "gpt-neox": megatron(
        built(hf.GPTNeoXModel, intermediate_size=64), (8, 8, 8), "embed_in.weight"
    ),
    "bloom": megatron(built(hf.BloomModel), (8, 8, 8)),
    "falcon": megatron(built(hf.FalconModel), (32, 8, 8)),
    "falcon grouped": megatron(
        built(hf.FalconModel, new_decoder_architecture=True, num_kv_heads=2), (16, 8, 8)
    ),
    "gpt-bigcode": Case(
        built(hf.GPTBigCodeModel, multi_query=False),
        regressed,
        hidden="c_proj.weight c_fc.weight",
        tables="wte.weight wpe.weight",
        views={"c_attn.weight": ((8, 8, 8), False)},
    ),
    "bert": bert,
    "bert classifier": replace(
        bert,
        make=built(hf.BertForSequenceClassification, intermediate_size=64),
        loss=classified,
        outer="pooler.dense.weight classifier.weight",
        tables=f"{bert.tables} word_embeddings.weight",
    ),
    "t5": t5,
    "t5 gated encoder": Case(
        built(hf.T5EncoderModel, **T5, feed_forward_proj="gated-gelu"),
        regressed,
        hidden="q.weight k.weight v.weight o.weight wi_0.weight wi_1.weight wo.weight",
        tables="shared.weight relative_attention_bias.weight",
    ),
    "vit": Case(
        built(hf.ViTForImageClassification, intermediate_size=64, image_size=8, patch_size=4),
        pictured,
        hidden=f"{ATTENTION} fc1.weight fc2.weight",
        outer="projection.weight classifier.weight",
        tables="cls_token position_embeddings",
    ),
    "peft llama": replace(
        llama,
        make=with_lora(llama.make, target_modules="all-linear"),
        hidden="*_proj.base_layer.weight",
        adapters="lora_A.default.weight lora_B.default.weight",
    ),
    "peft gpt2": replace(
        gpt2,
        make=with_lora(gpt2.make, target_modules=["c_attn"], fan_in_fan_out=True),
        views={
            "base_layer.weight": (3, True),
            "c_fc.weight": (1, True),
            "c_proj.weight": (1, True),
        },
        adapters="lora_A.default.weight lora_B.default.weight",
    ),
    "peft classifier": Case(
        with_lora(built(hf.RobertaForSequenceClassification), task_type="SEQ_CLS", use_dora=True),
        classified,
        hidden="base_layer.weight key.weight output.dense.weight intermediate.dense.weight",
        outer="classifier.*.dense.weight classifier.*.out_proj.weight",
        tables=f"{bert.tables} word_embeddings.weight",
        adapters="lora_A.default.weight lora_B.default.weight",
    ),
    "peft embedding and head": replace(
        llama,
        make=with_lora(llama.make, target_modules=["embed_tokens", "lm_head", "q_proj"]),
        hidden=f"q_proj.base_layer.weight k_proj.weight v_proj.weight o_proj.weight {MLP}",
        outer="lm_head.* lora_embedding_?.default",
        tables="embed_tokens.base_layer.weight",
        adapters="q_proj.lora_?.default.weight",
    ),
    "lora of parameters": hand_lora(handmade.PlainLora, "inner.weight", "u w"),
    "lora of layers": hand_lora(handmade.LayeredLora, "inner.weight", "u.weight ?.w.weight"),
    "lora by subclass": hand_lora(handmade.SubclassLora, "weight", "u w"),
    "nn.Transformer": Case(
        handmade.Translator,
        plain,
        hidden="out_proj.weight linear1.weight linear2.weight",
        outer="generator.weight",
        tables="source.weight target.weight",
        views={"in_proj_weight": (3, False)},
    ),
    "nn.TransformerEncoderLayer": Case(
        lambda: nn.TransformerEncoderLayer(32, 4, 64),
        lambda model: (model(F.one_hot(tokens(), 32).float())[..., 0] - 1).square().mean(),
        hidden="out_proj.weight linear1.weight linear2.weight",
        views={"in_proj_weight": (3, False)},
    ),
    "demo": demo,
    "demo as wide as its vocabulary": replace(demo, make=lambda: byte_model.ByteModel(256, 1)),
    "listed experts": mixture,
    "stacked experts": replace(
        mixture,
        make=lambda: handmade.Language(handmade.Stacked),
        hidden="out_proj.weight",
        outer="z.0.weight z.2.weight a v",
        tables="x.weight bias_k bias_v",
        views={"in_proj_weight": (3, False), "b": (2, True), "c": (1, True)},
    ),
    "one flat block": replace(
        mixture,
        make=lambda: handmade.Language(handmade.Grouped, depth=1),
        hidden="b.weight d.weight",
        outer="z.0.weight z.2.weight v",
        views={"a.weight": ((32, 16, 16), False), "c.weight": (2, False)},
    ),
}
