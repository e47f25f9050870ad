"""Tiny vision-language models with their families' own processors, and log-probs by transformers alone."""

import functools
import string

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import AddedToken

from lit_rlhf._patches.transformers import without_video
from tests.families import FAMILIES, make_family
from tests.tiny import make_tokenizer

EXACT = ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_QWEN = {"vision_start_token": "<|vision_start|>", "image_token": "<|image_pad|>", "vision_end_token": "<|vision_end|>"}
_GEMMA = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SMOL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES]
_VIT = FAMILIES["gemma3"].multimodal_config["vision_config"]
_QWEN_VIT = FAMILIES["qwen3_vl"].multimodal_config["vision_config"] | {"initializer_range": 0.3}


def picture(seed, size=(24, 16)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def _tokenizer(named, others, spelling, alphabet):
    tokenizer = make_tokenizer(alphabet)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in [*named.values(), *others]], special_tokens=True)
    options = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens=named,
        chat_template=_TEMPLATE.replace("IMAGE", spelling),
        **options,
    )


def make_processor(family, alphabet=string.ascii_lowercase + " :\n"):
    if family == "gemma3":
        tokenizer = _tokenizer(_GEMMA, [], "<start_of_image>", alphabet)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 12, "width": 12})
        return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=9)
    if family == "idefics3":
        tokenizer = _tokenizer({}, _SMOL, "<image>", alphabet)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    if family == "llava":
        tokenizer, size = _tokenizer({}, ["<image>"], "<image>\n", alphabet), {"height": 8, "width": 8}
        images, options = (
            transformers.CLIPImageProcessorPil(size=size, crop_size=size),
            {"num_additional_image_tokens": 1},
        )
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", tokenizer.chat_template, **options)
    tokenizer = _tokenizer(_QWEN, ["<|video_pad|>"], "".join(_QWEN.values()), alphabet)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    return without_video(kind)(images, tokenizer, chat_template=tokenizer.chat_template)


def make_vlm(family, processor, *, seed=0):
    token = processor.tokenizer.convert_tokens_to_ids
    text, like = {"vocab_size": len(processor.tokenizer)}, family
    if family == "gemma3":  # its window of 5 is shorter than an image
        config = {"vision_config": _VIT | {"image_size": 12}, "mm_tokens_per_image": 9}
        config |= {f"{name}_index": token(spelled) for name, spelled in _GEMMA.items()}
    elif family == "idefics3":
        like, text = "mistral3", text | {"model_type": "llama"}
        config = {"vision_config": _VIT | {"image_size": 16, "initializer_range": 0.3}, "scale_factor": 2}
        config |= {"image_token_id": token("<image>"), "pad_token_id": 0, "initializer_range": 0.1}
    elif family == "llava":
        like = "mistral3"
        config = {"vision_config": _VIT | {"model_type": "clip_vision_model", "image_size": 8}}
        config |= {"image_token_index": token("<image>"), "vision_feature_layer": -1}
    else:
        config = {f"{name}_id": token(spelled) for name, spelled in _QWEN.items()}
        config |= {"video_token_id": token("<|video_pad|>"), "vision_config": _QWEN_VIT}
        if family == "qwen2_5_vl":
            like, text = "qwen3_vl", text | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [2, 2, 2]}}
            config["vision_config"] = _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1], "depth": 2}
    return make_family(like, seed=seed, multimodal_type=family, multimodal_config=config, **text)


def save_vlm(folder, family, *, seed=0, processor=None):
    processor = processor or make_processor(family)
    make_vlm(family, processor, seed=seed).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@functools.cache
def load_processor(folder):
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    return (without_video(kind) or transformers.AutoProcessor).from_pretrained(folder)


def load_stock(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def question(*parts, role="user"):
    """A message of texts and PIL images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def stock_inputs(processor, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **options))


def stock_logprobs(model, inputs, ids):
    """Of the `ids` that follow a processor's `inputs`, by the model's own forward on the pixels."""
    prompt, ids = inputs["input_ids"], torch.tensor([ids])
    more = {name: torch.zeros_like(ids) for name, value in inputs.items() if value.shape == prompt.shape}
    more |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    longer = inputs | {name: torch.cat([inputs[name], value], 1) for name, value in more.items()}
    logits = model(**longer, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids.T)[:, 0]


MESSAGES = [
    [question(picture(0), "what is it")],
    [question("no image here")],
    [question("a ", picture(1, (16, 32)), " or ", picture(2, (32, 32)), " which")],
    [question(picture(3), picture(0), "same"), question("yes", role="assistant"), question("why", picture(4, (8, 8)))],
]
ROWS = [{"prompt": messages, "number": number} for number, messages in enumerate(MESSAGES)]
