"""A loop written for moolib: policy gradients on a toy environment, with five objects alone.

python examples/moolib_loop.py                        hosts a broker, and prints its address
python examples/moolib_loop.py --connect HOST:PORT    joins it
"""

import argparse
import random

import numpy as np
import torch

import elasticrl as moolib

NUM_CUES, NUM_ENVS, UNROLL_LENGTH = 4, 16, 4


class NameTheCue:
    """Pays for naming the cue that it shows. It has the old Gym protocol, and no spaces."""

    def reset(self):
        self.cue = random.randrange(NUM_CUES)
        return np.eye(NUM_CUES, dtype=np.float32)[self.cue]

    def step(self, action):
        reward = float(action == self.cue)
        return np.zeros(NUM_CUES, np.float32), reward, True, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--connect", help="the broker's HOST:PORT")
    parser.add_argument("--updates", type=int, default=100)
    args = parser.parse_args()

    if args.connect is None:
        broker = moolib.Broker()
        broker.listen("127.0.0.1:0")
        args.connect = broker.address
        print(f"Add a peer with --connect {broker.address}", flush=True)

    model = torch.nn.Linear(NUM_CUES, NUM_CUES)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    envs = moolib.EnvPool(NameTheCue, num_processes=1, batch_size=NUM_ENVS, num_batches=1)
    batcher = moolib.Batcher(UNROLL_LENGTH)

    rpc = moolib.Rpc()
    rpc.set_name(moolib.create_uid())
    rpc.connect(args.connect)
    group = moolib.Group(rpc, "example")
    accumulator = moolib.Accumulator("model", model.parameters(), model.buffers(), group=group)
    accumulator.set_virtual_batch_size(NUM_ENVS)

    state = envs.step(0, torch.zeros(NUM_ENVS, dtype=torch.int64)).result()["state"].clone()
    while accumulator.model_version() < args.updates:
        group.update()
        accumulator.update()
        if accumulator.wants_state():
            accumulator.set_state(optimizer.state_dict())
        if accumulator.has_new_state():
            optimizer.load_state_dict(accumulator.state())

        if accumulator.has_gradients():
            optimizer.step()
            accumulator.zero_gradients()
        elif not batcher.empty() and accumulator.wants_gradients():
            batch = batcher.get()
            policy = torch.distributions.Categorical(logits=model(batch["state"]))
            advantage = batch["reward"] - batch["reward"].mean()
            (-policy.log_prob(batch["action"]) * advantage).mean().backward()
            accumulator.reduce_gradients(NUM_ENVS)
        elif batcher.empty():
            with torch.no_grad():
                action = torch.distributions.Categorical(logits=model(state)).sample()
            result = envs.step(0, action).result()
            batcher.stack({"state": state, "action": action, "reward": result["reward"]})
            state = result["state"].clone()
        else:
            accumulator.wait(0.05)

    named = model(torch.eye(NUM_CUES)).softmax(-1).diagonal().mean()
    print(f"After {accumulator.model_version()} updates, it names {named:.0%} of the cues")


if __name__ == "__main__":
    main()
