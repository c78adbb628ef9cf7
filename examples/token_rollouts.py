"""The data flow of RL on language models, with a bigram table for a model: python examples/token_rollouts.py

A generator writes groups of completions of any length to a queue. The learner takes each group once, passes over those
from a policy that is too old, and publishes the next policy. The task is to count from the prompt up to the end token.
"""

import threading

import numpy as np

import replaybank as rb

VOCABULARY = 6
END = VOCABULARY - 1
MAX_LENGTH = 8
GROUP_SIZE = 8  # Completions of one prompt.
GROUPS_PER_BATCH = 4
MAX_LAG = 2  # Policy versions.
UPDATES = 150
LEARNING_RATE = 10.0
SCHEMA = {
    "tokens": rb.Field((None,), "int32"),  # The prompt, then the completion.
    "log_probs": rb.Field((None,), "float32"),  # Of the completion, under the policy that wrote it.
    "reward": rb.Field((), "float32"),
    "version": rb.Field((), "int64"),
}


def softmax(logits):
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def complete(probabilities, prompt, rng):
    tokens = [prompt]
    while tokens[-1] != END and len(tokens) <= MAX_LENGTH:
        tokens.append(rng.choice(VOCABULARY, p=probabilities[tokens[-1]]))
    return np.array(tokens)


def generate(client, stop):
    rng = np.random.default_rng(0)
    queue = client.buffer("rollouts")
    version, logits = client.fetch("bigrams")
    while not stop.is_set():
        version, logits = client.fetch("bigrams", newer_than=version) or (version, logits)
        probabilities, prompt = softmax(logits), rng.integers(END)
        group = [complete(probabilities, prompt, rng) for _ in range(GROUP_SIZE)]
        # One append is stored whole and in order, so a group stays together whatever other generators do.
        queue.append(
            {
                "tokens": group,
                "log_probs": [np.log(probabilities[tokens[:-1], tokens[1:]]) for tokens in group],
                "reward": [np.mean(np.diff(tokens) == 1) for tokens in group],
                "version": [version] * GROUP_SIZE,
            }
        )


def gradient_of(logits, batch):
    """The policy gradient, with each group's mean reward as its baseline and truncated importance ratios."""
    tokens, _ = batch.padded("tokens")
    old_log_probs, lengths = batch.padded("log_probs")
    previous, chosen = tokens[:, :-1], tokens[:, 1:]
    real = np.arange(chosen.shape[1]) < lengths[:, None]
    rewards = batch["reward"].reshape(-1, GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, keepdims=True)).reshape(-1, 1)
    probabilities = softmax(logits)
    ratios = np.minimum(probabilities[previous, chosen] / np.exp(old_log_probs), 2)
    scores = np.eye(VOCABULARY)[chosen] - probabilities[previous]
    gradient = np.zeros_like(logits)
    np.add.at(gradient, previous, (real * advantages * ratios)[..., None] * scores)
    return gradient / len(batch)


def main():
    batch_size = GROUPS_PER_BATCH * GROUP_SIZE
    logits, rewards, worst_lag = np.zeros((VOCABULARY, VOCABULARY)), [], 0
    with rb.local() as client:
        queue = client.create("rollouts", capacity=4 * batch_size, kind="queue", schema=SCHEMA)
        version = client.publish("bigrams", logits)
        stop = threading.Event()
        generator = threading.Thread(target=generate, args=(client, stop), daemon=True)
        generator.start()
        for _ in range(UPDATES):
            batch = queue.sample(batch_size, min_version=max(version - MAX_LAG, 0))
            rewards.append(batch["reward"].mean())
            worst_lag = max(worst_lag, version - batch["version"].min())
            logits += LEARNING_RATE * gradient_of(logits, batch)
            version = client.publish("bigrams", logits)
        stop.set()
        queue.clear()  # The generator may be waiting for room.
        generator.join()
    print(f"Mean reward went from {rewards[0]:.2f} to {np.mean(rewards[-10:]):.2f}; the worst lag was {worst_lag}.")


if __name__ == "__main__":
    main()
