import pytest
import torch

import poptorch

MODES = list(poptorch.DataLoaderMode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("drop_last", [True, False])
def test_each_epoch_has_the_batches_of_whole_calls(mode, drop_last):
    options, data = poptorch.Options().deviceIterations(2).replicationFactor(2), torch.arange(30)
    loader = poptorch.DataLoader(options, data, 3, drop_last=drop_last, mode=mode)
    expected = [part.tolist() for part in data.split(12)][: 2 if drop_last else 3]
    assert len(loader) == len(expected)
    for _ in range(2):
        assert [part.tolist() for part in loader] == expected


def test_processes_get_parts_that_do_not_overlap():
    def share(process):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(process, 3)
        return torch.cat(list(poptorch.DataLoader(options, torch.arange(24), 2, shuffle=True)))

    everything = torch.cat([share(process) for process in range(3)]).tolist()
    assert sorted(everything) == list(range(24)) != everything


def test_an_error_while_loading_ahead_reaches_the_caller():
    class Broken(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from range(4)
            raise OSError("a record is damaged")

    loader = poptorch.DataLoader(poptorch.Options(), Broken(), mode=poptorch.DataLoaderMode.Async)
    with pytest.raises(poptorch.Error, match="a record is damaged"):
        list(loader)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_fork_beside_a_running_model():
    layer, data = torch.nn.Linear(512, 512), torch.randn(64, 512)
    predict = poptorch.inferenceModel(layer)
    predict(data[:16])
    loader = poptorch.DataLoader(poptorch.Options(), data, 16, num_workers=1)
    torch.testing.assert_close(torch.cat([predict(x) for x in loader]), layer(data))


@pytest.mark.parametrize("settings", [{"mode": poptorch.DataLoaderMode.Async}, {"num_workers": 1}])
def test_a_pass_that_another_has_displaced_raises(settings):
    loader = poptorch.DataLoader(poptorch.Options(), range(5), **settings)
    outer = iter(loader)
    next(outer)
    assert [x.item() for x in loader] == [0, 1, 2, 3, 4]
    with pytest.raises(poptorch.Error, match="another pass"):
        next(outer)
