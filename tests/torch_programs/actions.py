"""Random sequences of a user's actions, on a model that Tremula runs and on an eager twin."""

import copy
import gc
import io
import random
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poptorch
from tremula.torch.compiled import Compiled

ACTIONS_PER_SEQUENCE = 14
# Adaptive methods get a large epsilon, so that rounding in a gradient near zero stays small.
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adam", {"eps": 1e-2}),
    ("AdamW", {"eps": 1e-2, "betas": (0.5, 0.9)}),
    ("RMSprop", {"eps": 1e-1, "momentum": 0.5}),
]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)
        self.scale, self.mask = 1.0, torch.ones(6)

    def forward(self, x, target):
        y = self.head(self.norm(self.body(x).tanh()) * self.mask) * self.scale
        return y, F.mse_loss(y, target) + 0.1 * self.head.weight.square().sum()


def _through_storage(x, value):
    x.untyped_storage().copy_(value.contiguous().untyped_storage())


EDITS = [
    torch.no_grad()(lambda x, value: x.copy_(value)),
    lambda x, value: x.data.mul_(0).add_(value),
    lambda x, value: setattr(x, "data", value.clone()),
    lambda x, value: x.detach().numpy().__setitem__(..., value.numpy()),
    lambda x, value: torch.from_dlpack(x.detach()).copy_(value),
    lambda x, value: torch._foreach_copy_([x.data], [value]),
    lambda x, value: x.share_memory_().data.copy_(value),
    _through_storage,
]


class Side:
    def __init__(self, model):
        self.model, self.optimizer, self.views, self.saved = model, None, {}, None

    def eager_step(self, batch):
        self.model.zero_grad()
        results = self.model.train()(*batch)
        results[1].backward()
        self.optimizer.step()
        return results


class Session:
    """Each public method is an action."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        torch.manual_seed(seed)
        model = Network()
        self._ours, self._theirs = self._sides = Side(model), Side(copy.deepcopy(model))
        self._trainer = self._predictor = self._function = None
        self.new_optimizer()

    def _batch(self):
        return torch.randn(8, 4), torch.randn(8, 2)

    def _name(self):
        return self._random.choice(
            [name for name in self._theirs.model.state_dict() if "num" not in name]
        )

    def _tensor(self, side, name):
        return side.model.state_dict(keep_vars=True)[name]

    def _value(self, name):
        return torch.rand(self._tensor(self._theirs, name).shape) + 0.1

    def _train(self):
        if self._trainer is None:
            self._trainer = poptorch.trainingModel(
                self._ours.model.train(), quiet(), self._ours.optimizer
            )
            self._trainer.train()
        return self._trainer

    def step(self):
        batch = self._batch()
        agree(self._train()(*batch), self._theirs.eager_step(batch))

    def eager_step(self):
        batch = self._batch()
        agree(*(side.eager_step(batch) for side in self._sides))

    def evaluate(self):
        if self._predictor is None:
            self._predictor = poptorch.inferenceModel(self._ours.model, quiet()).eval()
        batch = self._batch()
        agree(self._predictor(*batch), self._theirs.model.eval()(*batch))

    def validate_with_the_trainer(self):
        batch = self._batch()
        with torch.no_grad():
            agree(self._train().eval()(*batch), self._theirs.model.eval()(*batch))
        self._train().train()

    def call_the_back_end(self):
        """As `torch.compile` does, but with no Dynamo, which would take most of the time."""
        self._function = self._function or Compiled(lambda x, w, b: F.linear(x, w * 2, b))
        x, (ours, theirs) = torch.randn(8, 4), (side.model.body for side in self._sides)
        with torch.no_grad():
            agree(
                self._function(x, ours.weight, ours.bias),
                F.linear(x, theirs.weight * 2, theirs.bias),
            )

    def edit_a_weight(self):
        name, edit = self._name(), self._random.choice(EDITS)
        value = self._value(name)
        for side in self._sides:
            side.views.pop(name, None)
            edit(self._tensor(side, name), value)

    def use_a_lasting_view(self):
        """The first time takes a NumPy view. Later ones write through it, unseen by PyTorch."""
        name = self._random.choice([*self._ours.views, "body.weight"])
        value = self._value(name).numpy()
        for side in self._sides:
            if name in side.views:
                side.views[name][...] = value
            else:
                side.views[name] = self._tensor(side, name).detach().numpy()

    def replace_a_parameter(self):
        layer, name = self._random.choice(["body", "head"]), self._random.choice(["weight", "bias"])
        value = self._value(f"{layer}.{name}")
        for side in self._sides:
            side.views.pop(f"{layer}.{name}", None)
            setattr(getattr(side.model, layer), name, nn.Parameter(value.clone()))
        self.new_optimizer()

    def replace_a_layer(self):
        layer = nn.Linear(6, 2)
        for side in self._sides:
            side.model.head = copy.deepcopy(layer)
        self.new_optimizer()

    def change_an_attribute(self):
        way, scale, mask = self._random.randrange(3), self._random.choice([0.5, 1.0]), torch.rand(6)
        for side in self._sides:
            if way == 0:
                side.model.scale = scale
            elif way == 1:
                side.model.mask = mask.clone()
            else:
                side.model.mask.copy_(mask)

    def freeze_or_thaw(self):
        for side in self._sides:
            side.model.body.requires_grad_(not side.model.body.weight.requires_grad)

    def load_weights(self):
        state = Network().state_dict()
        self._random.choice([self._ours.model, self._trainer or self._ours.model]).load_state_dict(
            state
        )
        self._theirs.model.load_state_dict(state)

    def new_optimizer(self):
        name, settings = self._random.choice(OPTIMIZERS)
        package = self._random.choice([torch.optim, poptorch.optim])
        if package is torch.optim and settings.get("momentum") == 0.9:
            settings = settings | {"dampening": 0.5}
        layers = self._random.sample(["body", "norm", "head"], self._random.randint(1, 3))
        rates = [self._random.choice([0.01, 0.05]) for _ in layers]
        for side, source in (self._ours, package), (self._theirs, torch.optim):
            parts = zip((getattr(side.model, layer) for layer in layers), rates, strict=True)
            groups = [{"params": part.parameters(), "lr": rate} for part, rate in parts]
            side.optimizer, side.saved = getattr(source, name)(groups, 0.1, **settings), None
        if self._trainer:
            self._trainer.setOptimizer(self._ours.optimizer)

    def change_a_setting(self):
        key, value = self._random.choice([("lr", 0.02), ("lr", 0.0), ("weight_decay", 0.2)])
        for side in self._sides:
            side.optimizer.param_groups[-1][key] = value
        if self._trainer and self._random.random() < 0.3:
            self._trainer.setOptimizer(self._ours.optimizer)

    def add_a_group(self):
        for side in self._sides:
            held = {x for group in side.optimizer.param_groups for x in group["params"]}
            if others := [x for x in side.model.parameters() if x not in held]:
                side.optimizer.add_param_group({"params": others, "lr": 0.03})
                side.saved = None

    def clear_the_state(self):
        for side in self._sides:
            side.optimizer.state.clear()

    def save_or_restore_a_checkpoint(self):
        for side in self._sides:
            if side.saved is None:
                side.saved = io.BytesIO()
                torch.save([side.model.state_dict(), side.optimizer.state_dict()], side.saved)
            else:
                weights, state = torch.load(io.BytesIO(side.saved.getvalue()))
                side.model.load_state_dict(weights)
                side.optimizer.load_state_dict(state)

    def save_and_load_the_executable(self):
        self.step()
        with tempfile.TemporaryDirectory() as folder:
            self._train().save(folder)
            self._trainer, self._predictor = poptorch.load(folder), None
        self._ours.model, self._ours.optimizer = self._trainer.model, self._trainer._optimizer
        for side in self._sides:
            side.views.clear()

    def drop_a_wrapper(self):
        way = self._random.randrange(4)
        if way == 0:
            self._predictor = self._function = None
        elif self._trainer and way == 1 and self._trainer.isAttachedToDevice():
            self._trainer.detachFromDevice()
        elif self._trainer:
            if way == 2:
                self._trainer.destroy()
            self._trainer = None
            gc.collect(0)

    def compare(self):
        agree(self._ours.model.state_dict(), self._theirs.model.state_dict())


def quiet():
    return poptorch.Options().showCompilationProgressBar(False)


def agree(ours, theirs):
    assert_close(ours, theirs, rtol=2e-3, atol=2e-4)


def check(seed):
    session, done = Session(seed), []
    actions = [name for name in vars(Session) if not name.startswith("_")]
    choices = random.Random(seed).choices(
        actions + 5 * ["step"] + 3 * ["evaluate"], k=ACTIONS_PER_SEQUENCE
    )
    try:
        for action in *choices, "step", "evaluate", "compare":
            done.append(action)
            getattr(session, action)()
    except Exception as error:
        error.add_note(f"actions of seed {seed}: {', '.join(done)}")
        raise
