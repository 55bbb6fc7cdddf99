import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import audits
import pytest
import threadpoolctl
import torch
import toys
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

import baylime_torch as bl
from baylime_torch.audit.pipeline import overlap

OPTIONS = {"segments": "grid:16", "n_samples": 32}
PATIENCE = 300  # seconds; reached only if a stage waits for one that it should overlap


@pytest.fixture
def explainer(device):
    return bl.BayLime(toys.red_classifier(), prior=None, device=device)


def test_each_result_is_what_explain_gives_with_its_seed(explainer):
    pictures = [toys.picture(cell) for cell in range(6)]
    one, many = (list(bl.explain_many(explainer, pictures, workers=n, **OPTIONS)) for n in (1, 4))
    assert len({outcome.explanation.settings.seed for outcome in one}) == 6
    for cell, (first, second) in enumerate(zip(one, many, strict=True)):
        alone = explainer.explain(pictures[cell], seed=first.explanation.settings.seed, **OPTIONS)
        assert first.index == alone.top(1)[0].segment == cell
        assert first.explanation.weights.equal(alone.weights)
        assert second.explanation.weights.equal(alone.weights)


def test_an_endless_iterable_is_read_only_a_little_ahead(explainer):
    counter, threads = itertools.count(), threading.active_count()
    stream = bl.explain_many(explainer, (toys.picture() for _ in counter), workers=2, **OPTIONS)
    assert next(counter) == 0
    state = torch.get_rng_state()
    assert len(list(itertools.islice(stream, 3))) == 3
    assert torch.is_grad_enabled() and torch.get_rng_state().equal(state)
    stream.close()
    assert next(counter) < 12
    assert threading.active_count() <= threads + 1  # tqdm's monitor


def test_a_dataset_gives_labels_only_on_request(device):
    images = torch.stack([toys.tensor(toys.picture())] * 2)
    data = TensorDataset(images, torch.tensor([0, 1]))
    explainer = bl.BayLime(toys.RedDetector(), device=device)
    for use_labels, targets in ((False, [1, 1]), (True, [0, 1])):
        outcomes = bl.explain_many(explainer, data, use_labels=use_labels, **OPTIONS)
        assert [outcome.explanation.target for outcome in outcomes] == targets


def test_a_bad_entry_is_raised_in_its_turn_or_recorded(explainer):
    class Broken(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"image": toys.picture(1 // (1 - index) % 16)}

    outcomes = list(bl.explain_many(explainer, Broken(), errors="record", **OPTIONS))
    assert [outcome.explanation is None for outcome in outcomes] == [False, True, False]
    assert isinstance(outcomes[1].error, ZeroDivisionError)
    for images in (Broken(), (Broken()[index] for index in range(3))):
        stream = bl.explain_many(explainer, images, **OPTIONS)
        assert next(stream).index == 0
        with pytest.raises(ZeroDivisionError):
            next(stream)


def test_python_and_the_command_line_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    audits.save_pictures("photos/a/x.png", "photos/b/x.png")
    audits.explain("photos")
    for outcome in bl.explain_many(bl.BayLime(audits.model(), prior=None), "photos", **OPTIONS):
        assert outcome.explanation.weights.equal(bl.load(f"out/{outcome.name}.baylime").weights)


def test_the_model_runs_while_its_neighbours_are_prepared_and_finished():
    # Item n's model stage ends only if n + 1 is prepared, and n − 1 finished, during it.
    running, prepared, finished = ([threading.Event() for _ in range(7)] for _ in range(3))
    for event in (running[0], running[6], prepared[6], finished[0]):
        event.set()

    def before(item):
        assert running[item - 1].wait(PATIENCE)
        prepared[item].set()

    def model(item, _):
        running[item].set()
        assert prepared[item + 1].wait(PATIENCE) and finished[item - 1].wait(PATIENCE)
        return threading.current_thread()

    def after(item, thread):
        assert running[item + 1].wait(PATIENCE)
        finished[item].set()
        return thread

    stream = overlap(range(1, 6), before, model, after, workers=1)
    assert [future.result() for _, future in stream] == [threading.current_thread()] * 5


def test_what_the_model_finished_is_kept_after_an_interrupt():
    kept, interrupted = [], threading.Event()

    def model(item, _):
        if item == 2:
            interrupted.set()
            raise KeyboardInterrupt

    def after(item, _):
        interrupted.wait(PATIENCE)
        kept.append(item)

    with pytest.raises(KeyboardInterrupt):
        list(overlap(range(9), lambda item: None, model, after, workers=1))
    assert kept == [0, 1]


def test_a_source_may_reuse_its_buffer_or_close_its_files(explainer, tmp_path):
    def frames():
        buffer = torch.empty(3, 32, 32)
        for cell in range(6):
            yield buffer.copy_(toys.tensor(toys.picture(cell)))

    def opened():
        for cell in range(6):
            toys.picture(cell).save(tmp_path / "frame.png")
            with Image.open(tmp_path / "frame.png") as image:
                yield image

    for source in (frames(), opened()):
        outcomes = bl.explain_many(explainer, source, **OPTIONS)
        assert [outcome.explanation.top(1)[0].segment for outcome in outcomes] == [*range(6)]


def test_workers_take_one_core_each_and_leave_other_threads_as_found():
    def count(*_):
        return torch.get_num_threads()

    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(count).result()

    fresh = in_a_new_thread()
    count()
    with threadpoolctl.threadpool_limits(3, "openmp"):
        stream = overlap([0], count, lambda _, n: (n, count()), lambda _, n: (*n, count()), 2)
        assert [future.result() for _, future in stream] == [(1, 3, 1)]
        assert count() == 3 and in_a_new_thread() == fresh


def test_the_number_of_cores_does_not_change_a_fit():
    explainer = bl.BayLime(toys.small_classifier())
    [record] = explainer.record(explainer.prepare(toys.picture(), segments="grid:60"))
    fits = []
    for cores in (1, 2):
        with threadpoolctl.threadpool_limits(cores, "openmp"):
            fits.append(bl.Explanation.fit(record).weights)
    assert fits[0].equal(fits[1])
