"""Model calls that hold pictures, and the log-probabilities that stock transformers gives them."""

import functools

import torch

from burnish.core.records import Call, Episode, Sampling
from burnish.core.targets import sampled_targets
from tests.support.tiny_vision import context, picture, stock_processor

A, B, TALL = picture(0), picture(1), picture(2, (16, 40))  # the first two have the same tokens
processor_of = functools.cache(stock_processor)


def call_of(policy, reply, *parts):
    ids, media = context(policy.network.picture_processor, *parts)
    return Call(ids, Sampling(len(reply)), reply, [0.0] * len(reply), [0] * len(reply), media=media)


def forking_calls(policy):
    return [
        call_of(policy, [40, 41, 42], "see ", A, " ok"),
        call_of(policy, [40, 50], "see ", A, " ok"),
        call_of(policy, [40, 41, 42], "see ", B, " ok"),
        call_of(policy, [60, 61], "see ", A, " or", TALL, ",", A),
        call_of(policy, [70, 71], "see nothing"),
    ]


def targets_of(calls):
    return sampled_targets([Episode({}, 0, calls=[call]) for call in calls])


def stock_logp(family, network, call):
    ids, processor = torch.tensor([call.context_ids + call.sampled_ids]), processor_of(family)
    inputs = {}
    if images := [placed.picture.image() for placed in call.media]:
        inputs = dict(processor(images=[images], text=[processor.image_token * len(images)], return_tensors="pt"))
        del inputs["attention_mask"]
    kinds = {name: (ids == network.config.image_token_id).long() for name in inputs if "type_ids" in name}
    logits = network(**inputs | kinds | {"input_ids": ids}, use_cache=False).logits[0, len(call.context_ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, torch.tensor(call.sampled_ids)[:, None])[:, 0]
