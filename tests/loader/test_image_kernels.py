"""Pillow and torchvision inside a loader: the libraries themselves give every expected answer."""

import copy
import functools
import io
import pickle
import random
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import eventually
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFile, ImageFilter, ImageOps
from torchvision import datasets, models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import mploader as ml
from mploader.imaging import pillow_pixels
from mploader.loader.fuse import deferred, pending, self_check, status

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
KINDS = ["4:2:0", "4:2:2", "4:4:4", "restarts", "progressive", "L", "CMYK", "RGB", "P", "RGBA"]
# On some CPUs torchvision resizes a tensor's bytes as floats, and we leave that to it.
RESIZES_BYTES = v2.functional._geometry._do_native_uint8_resize_on_cpu(
    v2.InterpolationMode.BILINEAR
)


@pytest.fixture(autouse=True)
def kernels_are_loaded():
    """A process that has them uses them from its first image on."""
    differing = {check for check in self_check.CHECKS if not self_check.passes(check)}
    assert differing == (set() if RESIZES_BYTES else {"v2 on tensors"})


def encoded(rng, kind="4:2:0", size=None):
    width, height = size or (rng.randint(5, 160), rng.randint(1, 160))
    image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
    options = {"format": "JPEG", "quality": rng.choice([60, 95, 100]), "comment": b"kept"}
    if ":" in kind:
        options["subsampling"] = kind
    elif kind in ("restarts", "progressive"):
        options |= {"restart_marker_blocks": 3, "progressive": kind == "progressive"}
    else:
        image = image.convert(kind)
        options = options if kind in ("L", "CMYK") else {"format": "PNG"}
    image.save(file := io.BytesIO(), **options)
    return file.getvalue()


def described(value):
    if isinstance(value, list | tuple):
        return [described(part) for part in value]
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        order = np.argsort(value.stride()).tolist() if min(value.shape[1:], default=0) > 1 else []
        values = value.contiguous().view(torch.uint8).numpy().tobytes()
        return type(value), value.shape, value.dtype, order, values
    return value


class Files:
    """Gives what its steps make of each file, or the step that raised, and then a draw."""

    def __init__(self, files, steps):
        self.files, self.steps = files, steps

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        value = self.files[index]
        try:
            for number, step in enumerate([opened, *self.steps]):  # noqa: B007
                value = step(value)
            value = described(value)
        except Exception as error:
            value = number, type(error), str(error).split(" <")[0]
        return value, torch.rand(1).item(), random.random()


def opened(file):
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)


def rgb(image):
    return image.convert("RGB")


def epochs(kind, dataset, count=2, **options):
    torch.manual_seed(0)
    random.seed(0)
    loader = kind(dataset, **{"batch_size": 3, "collate_fn": list} | options)
    return loader, [batch for _ in range(count) for batch in loader]


def assert_as_torch(dataset, count=2, **options):
    """The second epoch decodes only the crops, by the index that the first has made."""
    loader, ours = epochs(ml.DataLoader, dataset, count, **options)
    options.pop("multiprocessing_context", None)
    assert ours == epochs(torch.utils.data.DataLoader, dataset, count, **options)[1]
    return loader


def method(name, *given, **named):
    return functools.partial(called, name, given, named)


def called(name, given, named, image):
    return getattr(image, name)(*given, **named)


def enhanced(kind, factor, image):
    return kind(image).enhance(factor)


def pillow_step(rng):
    size, left, top = (rng.randint(1, 90), rng.randint(1, 90)), *rng.choices(range(-3, 20), k=2)
    matrix = [round(rng.gauss(mean, 0.4), rng.choice([1, 9])) for mean in (1, 0, 0, 0, 1, 0)]
    kind = rng.choice([ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness])
    return rng.choice(
        [
            *[method("resize", size, rng.randrange(6))] * 4,
            *[method("crop", (left, top, left + size[0], top + size[1]))] * 3,
            *[method("transpose", rng.randrange(7))] * 2,
            method("convert", rng.choice(["L", "RGB", "HSV", "RGBA"])),
            method("filter", ImageFilter.GaussianBlur(rng.choice([0, 1, 40, 3 * rng.random()]))),
            method("transform", size, 0, matrix, rng.choice([0, 2, 3]), fillcolor=(9, 8, 7)),
            method("rotate", rng.uniform(-40, 40), rng.choice([2, 3])),
            functools.partial(enhanced, kind, round(rng.uniform(-0.5, 2), rng.choice([1, 9]))),
            rng.choice([ImageOps.equalize, ImageOps.autocontrast, ImageOps.exif_transpose]),
        ]
    )


def geometry(rng, t):
    size = rng.choice([rng.randint(2, 70), (rng.randint(2, 70), rng.randint(2, 70))])
    mode = v1.InterpolationMode(rng.choice(["bilinear", "bicubic"] * 2 + ["nearest", "lanczos"]))
    ratio = rng.choice([(3 / 4, 4 / 3), (2, 3), (0.1, 0.2)])
    return rng.choice(
        [
            *[t.RandomResizedCrop(size, (rng.random(), 1), ratio, mode)] * 3,
            t.Resize(size, mode, rng.choice([None, None, 80])),
            t.CenterCrop(size),
            t.RandomCrop(size, rng.choice([None, 0, 4, (1, 9), (1, 2, 30, 40)])),
            t.RandomHorizontalFlip(),
            t.RandomVerticalFlip(),
        ]
    )


def recipe(rng):
    t = rng.choice([v1, v2])
    jitter = t.ColorJitter(*(rng.choice([0, 0.4]) for _ in range(4)))
    colours = [jitter, t.RandomApply([jitter]), t.RandomGrayscale(0.5), t.RandomSolarize(99)]
    colours += [t.RandAugment(interpolation=v1.InterpolationMode.BILINEAR), t.AutoAugment()]
    steps = [geometry(rng, t) for _ in range(rng.randint(1, 3))]
    steps += rng.choices([*colours, pillow_step(rng)], k=rng.randrange(3))
    rng.shuffle(steps)
    normalize = t.Normalize(*rng.choice([(MEAN, STD), ([rng.random()], [0.3])]))
    moves = [geometry(rng, t) for _ in range(rng.randrange(4))]
    steps += rng.choice(
        [
            [],
            [v1.ToTensor(), normalize, t.RandomErasing()],
            [t.PILToTensor(), *moves, t.ConvertImageDtype(torch.float16)],
            [v2.ToImage(), *moves, v2.ToDtype(torch.float32, scale=True), normalize],
            [v2.ToImage(), *moves, v2.ToDtype(torch.float64), v2.ToPureTensor()],
            [models.ResNet50_Weights.DEFAULT.transforms(crop_size=20, resize_size=23)],
        ]
    )
    return t.Compose(steps)


def random_dataset(rng):
    files = [encoded(rng, kind) for kind in KINDS[:1] + rng.choices(KINDS, k=2)]
    steps = [rgb] * (rng.random() < 0.7)
    if rng.random() < 0.4:
        return Files(files, steps + [pillow_step(rng) for _ in range(rng.randint(1, 4))])
    return Files(files, [*steps, recipe(rng)])


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1 << 32))
def test_bits_draws_types_and_errors_are_torch_s(seed):
    assert_as_torch(random_dataset(random.Random(seed)))


@pytest.mark.parametrize(("start", "count"), [("fork", 2), ("spawn", 1)])
def test_workers_give_them_too(start, count):
    rng = random.Random(start)
    large = Files([encoded(rng, size=(1500, 1500))] * 4, [method("resize", (9, 9))])  # wakes them
    dataset = torch.utils.data.ConcatDataset([large, *(random_dataset(rng) for _ in range(30))])
    loader = assert_as_torch(dataset, count, num_workers=count, multiprocessing_context=start)
    why = status.why_off(loader)
    assert why is None or (not RESIZES_BYTES and why.endswith("results for v2 on tensors"))


@pytest.mark.parametrize("t", [v1, v2])
def test_the_usual_recipe_never_reaches_pillow_s_pixels(t, tmp_path, monkeypatch):
    rng, paths = random.Random(0), [tmp_path / f"{number}.jpg" for number in range(3)]
    for path in paths:
        path.write_bytes(encoded(rng, size=(150, 120)))
    floats = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    steps = [t.RandomResizedCrop(32), t.RandomHorizontalFlip(), *floats, t.Normalize(MEAN, STD)]
    dataset = Files(paths, [rgb, t.Compose(steps)])
    theirs = epochs(torch.utils.data.DataLoader, dataset)[1]
    epochs(ml.DataLoader, dataset)  # which makes the checks
    monkeypatch.delattr(Image.core, "new")
    assert epochs(ml.DataLoader, dataset)[1] == theirs
    ml.install()
    try:
        assert epochs(torch.utils.data.DataLoader, dataset)[1] == theirs
    finally:
        ml.uninstall()
    ml.config.set_image_kernels(False)
    loader, batches = epochs(ml.DataLoader, dataset)
    assert batches[0][0][0][:2] == (1, AttributeError)
    assert "set_image_kernels" in status.why_off(loader)


@pytest.mark.parametrize("lenient", [False, True])
def test_a_damaged_file_raises_at_the_same_call_or_has_the_same_pixels(lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    rng, files = random.Random(1), []
    sound = [encoded(rng, kind, (70, 60)) for kind in KINDS[:4]]
    for _ in range(200):
        file = bytearray(rng.choice(sound))
        at = rng.randrange(rng.choice([700, len(file)]))
        file[at : rng.choice([at + 1] * 3 + [at + 9, None])] = rng.randbytes(1)
        files.append(bytes(file))
    assert_as_torch(Files(files, [rgb, method("crop", (3, 3, 60, 50))]), 1)


def drawn_on(image):
    other = image.copy()
    ImageDraw.Draw(image).line((0, 0, 30, 30), "red")
    return image, other, image.resize((9, 9))


def poked(image):
    pixels, before = image.load(), image.crop((0, 0, 9, 9))
    pixels[1, 2] = pixels[3, 4]
    return before, image.crop((0, 0, 9, 9)), image.load()[1, 2]


def pasted(image):
    image.paste(image.crop((5, 5, 20, 20)).transpose(0))
    return image


def closed(image):
    kept = image.convert("RGB")
    image.close()
    kept.thumbnail((20, 20))
    with pytest.raises(ValueError, match="closed"):
        image.resize((9, 9))
    return kept


def drafted(image):
    image.draft("RGB", (10, 10))
    return image.copy()


def copied(image):
    image = rgb(image)
    return copy.copy(image), pickle.loads(pickle.dumps(image)), image == image.copy()


def test_any_other_use_gets_real_pixels():
    files = [encoded(random.Random(2), size=(150, 120))]
    uses = [drawn_on, poked, pasted, closed, drafted, copied, method("split"), method("getbbox")]
    for use in [
        *uses,
        method("resize", (9, 9), box=(1, 1, 20, 20)),
        method("crop", (0.5, 1, 9, 9)),
    ]:
        (batch, _) = epochs(torch.utils.data.DataLoader, Files(files, [use]))[1]
        assert not isinstance(batch[0][0][0], int) or use.args[0] == "getbbox"  # it did not raise
        assert_as_torch(Files(files, [use]))


def test_a_file_is_closed_and_may_change_once_it_is_loaded(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(content := encoded(random.Random(3), size=(150, 120)))

    def overwritten(image):
        file = image.fp
        image.load()
        path.write_bytes(b"")
        result = image.copy()
        path.write_bytes(content)
        return result, file.closed

    assert_as_torch(Files([path], [overwritten]))


def test_other_threads_and_later_code_see_plain_pillow():
    file, seen = encoded(random.Random(4), size=(40, 30)), {}
    before = [dict(vars(owner)) for owner in (Image, Image.Image, ImageFile.ImageFile, v1.Compose)]

    def look(name):
        seen[name] = rgb(opened(file))

    def both(_):
        look("loader")
        (thread := threading.Thread(target=look, args=["thread"])).start()
        thread.join()

    for _ in ml.DataLoader(Files([file], [both]), collate_fn=list):
        look("loop")
    assert {name for name, image in seen.items() if deferred.pending(image)} == {"loader"}
    assert seen["loader"] == seen["thread"]
    assert before == [
        vars(owner) for owner in (Image, Image.Image, ImageFile.ImageFile, v1.Compose)
    ]


def test_it_steps_aside_where_a_library_differs(monkeypatch):
    monkeypatch.setattr(self_check, "verdicts", {"pixels": True})
    monkeypatch.setattr(pillow_pixels, "blur", lambda pixels, sigma: pixels)
    files = [encoded(random.Random(5), size=(40, 30))]
    loader = assert_as_torch(Files(files, [rgb, method("filter", ImageFilter.GaussianBlur(1))]))
    assert status.why_off(loader).endswith("gives other results for blur")


def test_the_user_s_changes_to_the_libraries_and_the_steps_hold(monkeypatch):
    files = [encoded(random.Random(6), size=(40, 30))] * 3
    crop, normalize = v1.RandomResizedCrop(9), v1.Normalize(list(MEAN), STD)

    def drifting(image):
        normalize.mean[0] = random.random()
        return image

    dataset = Files(files, [drifting, v1.Compose([crop, v1.ToTensor(), normalize])])
    assert_as_torch(dataset)
    with normalize.register_forward_hook(lambda _, given, result: -result):
        assert_as_torch(dataset)
    for owner, name, other in [
        (v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (1, 2, 3, 4))),
        (v1.functional, "resized_crop", lambda image, *_, **__: image),
        (Image.Image, "resize", lambda image, *_: image),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, other)
            assert_as_torch(dataset)


@pytest.mark.parametrize("returned", ["Tensor", "TVTensor"])
def test_torchvision_s_images_collate_as_in_torch(returned):
    steps = v2.Compose([v2.RandomResizedCrop(80), v2.ToImage(), v2.ToDtype(torch.float32, True)])

    class Photos(Files):
        def __getitem__(self, index):
            return {"image": steps(rgb(opened(self.files[index])))}

    dataset = Photos([encoded(random.Random(9), size=(150, 120))] * 3, [])
    with tv_tensors.set_return_type(returned):
        ours, theirs = (
            [batch["image"] for batch in epochs(kind, dataset, collate_fn=None)[1]]
            for kind in (ml.DataLoader, torch.utils.data.DataLoader)
        )
    assert described(ours) == described(theirs)


def test_a_stream_and_a_collate_function_use_them_too():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (rgb(opened(encoded(random.Random(seed), size=(40, 30)))) for seed in range(4))

    def collate(images):
        return described([v1.Compose([v1.RandomResizedCrop(9), v1.ToTensor()])(i) for i in images])

    assert status.why_off(assert_as_torch(Stream(), collate_fn=collate)) is None


class Wrapper:
    def __init__(self, steps):
        self.steps = v1.Compose([*steps, v1.PILToTensor()])

    def __call__(self, image):
        return self.steps(image)


@pytest.mark.parametrize(
    "transform",
    [
        Wrapper([v1.RandomResizedCrop(24), v1.RandomHorizontalFlip()]),
        Wrapper([v1.RandomCrop(40, 4), v1.AutoAugment(), v1.RandAugment()]),
        Wrapper([v2.CenterCrop(30), v2.GaussianBlur((3, 5)), v1.GaussianBlur(9)]),
        models.ResNet50_Weights.DEFAULT.transforms(crop_size=20, resize_size=23),
    ],
)
def test_fuse_differs_only_by_rounding(transform, tmp_path, recwarn):
    rng = random.Random(7)
    (tmp_path / "a").mkdir()
    for number, kind in enumerate(KINDS):
        Path(tmp_path, "a", f"{number}.jpg").write_bytes(encoded(rng, kind, (70, 50)))
    dataset, options = datasets.ImageFolder(tmp_path, transform), {"collate_fn": None}
    loader, ours = epochs(ml.DataLoader, dataset, fuse=True, **options)
    theirs = epochs(ml.DataLoader, dataset, seed_batches=True, **options)[1]
    level = 1 if ours[0][0].dtype is torch.uint8 else 1 / 255 / 0.22
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3 * level)
    assert status.why_off(loader) is None
    assert not [each for each in recwarn if each.category is not DeprecationWarning]


def test_fuse_keeps_a_mask_with_its_image():
    """A dataset that seeds twice must get the same crop from our step and from torchvision's."""
    crop = v1.RandomResizedCrop(16, interpolation=v1.InterpolationMode.NEAREST)

    def paired(image):
        state = torch.get_rng_state()
        ours = v1.Compose([crop])(image)
        torch.set_rng_state(state)
        return ours.tobytes() == crop(image).tobytes()

    ml.install(fuse=True)
    try:
        dataset = Files([encoded(random.Random(8), size=(70, 50))] * 9, [rgb, paired])
        batches = epochs(torch.utils.data.DataLoader, dataset)[1]
    finally:
        ml.uninstall()
    assert {sample[0] for batch in batches for sample in batch} == {True}


class Results(Files):
    def __getitem__(self, index):
        return functools.reduce(lambda value, step: step(value), self.steps, self.files[index])


def fused(dataset, **options):
    return epochs(ml.DataLoader, dataset, fuse=True, **{"collate_fn": None} | options)[1]


def alone(tensor):
    return tensor.clone()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1 << 32))
def test_a_fused_batch_has_the_bits_of_its_samples(seed):
    rng = random.Random(seed)
    t, shape = rng.choice([v1, v2]), (rng.choice([20, 90]), 30, 3)
    files = [encoded(rng, rng.choice(KINDS[:4]), (150, 120)) for _ in range(4)]
    planes = np.frombuffer(rng.randbytes(4 * np.prod(shape)), np.uint8).reshape(4, 3, *shape[:2])
    files, opens = rng.choice([(files, opened), (planes.transpose(0, 2, 3, 1), Image.fromarray)])
    steps = [rng.choice([t.RandomCrop(16, 5), t.RandomCrop(16), t.RandomResizedCrop(16)])]
    steps += [t.RandomHorizontalFlip(), t.RandomVerticalFlip()]
    rng.shuffle(steps)
    floats = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    halves = [v2.ToImage(), v2.ToDtype(torch.float16)]
    ends = [[t.PILToTensor()], halves, *[[*floats, t.Normalize([0.4], [0.3])]] * 2]
    grey = [method("convert", "L")] * (rng.random() < 0.3)
    steps = t.Compose(grey + steps + rng.choice(ends))
    kinds = set()

    def noted(tensor):
        kinds.add(isinstance(tensor, pending.PendingTensor))
        return tensor

    ours = described(fused(Results(files, [opens, steps, noted])))
    assert kinds == {True}
    assert ours == described(fused(Results(files, [opens, steps, alone])))
    assert ours == described(fused(Results(files, [opens, steps]), collate_fn=torch.stack))


def changed_through_numpy(tensor):
    tensor.numpy()[0] = 3
    return tensor


def changed_through_an_alias(tensor):
    torch.Tensor(tensor)[0] = 3
    return tensor


def labelled(tensor):
    tensor.label = 3
    return tensor.add_(1) * tensor.label


def held_by_torch(tensor):
    holder = torch.zeros(3, 9, 9)
    holder.grad = tensor
    return tensor + holder


TENSOR_USES = [
    held_by_torch,
    *(alone, changed_through_numpy, changed_through_an_alias, labelled, copy.deepcopy, copy.copy),
    *(torch.as_tensor, torch.Tensor, torch.from_dlpack, tv_tensors.Mask),
    *(method("unsqueeze_", 0), method("as_subclass", torch.Tensor), method("tolist"), repr),
    v2.Pad(2, fill={tv_tensors.Image: 1, torch.Tensor: 0.5}),
    lambda tensor: tensor,
    lambda tensor: torch.from_numpy(np.asarray(tensor)),
    lambda tensor: pickle.loads(pickle.dumps(tensor)),
    lambda tensor: torch.cat([tensor, torch.ones_like(tensor), tensor]),
    lambda tensor: torch.stack([tensor, tensor], 1),
    lambda tensor: torch.stack([tensor, tensor.mul_(2)]),
    lambda tensor: torch.zeros(3, 9, 9).copy_(tensor),
    lambda tensor: torch.utils.data.default_collate([tensor]),
    lambda tensor: tv_tensors.Image(torch.ones(9, 9)) * tensor,
]


@pytest.mark.parametrize("t", [v1, v2])
def test_any_other_use_of_a_fused_tensor_gets_the_real_one(t):
    floats = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    files = [encoded(random.Random(2), size=(50, 40))]
    for use in TENSOR_USES:
        dataset = Results(files, [opened, t.Compose([t.CenterCrop(9), *floats]), use])
        ((ours,), _) = fused(dataset, collate_fn=list)
        assert type(ours) is type(theirs := dataset[0]), use
        if isinstance(ours, torch.Tensor):
            assert torch.equal(ours, theirs), use
        else:
            assert ours == theirs


def test_fused_batches_do_not_depend_on_the_workers():
    steps = v1.Compose([v1.RandomResizedCrop(9), v1.RandomHorizontalFlip(), v1.ToTensor()])
    dataset = Results([encoded(random.Random(3), size=(50, 40))] * 7, [opened, steps])
    forked = fused(dataset, num_workers=2, multiprocessing_context="fork")
    assert described(forked) == described(fused(dataset))
    assert len({image.numpy().tobytes() for batch in forked for image in batch}) == 14


def test_a_fused_dataset_can_catch_the_error_of_a_damaged_file():
    sound, steps = encoded(random.Random(3), size=(150, 120)), v1.Compose([v1.ToTensor()])

    def guarded(file):
        try:
            return steps(opened(file))
        except OSError:
            return torch.zeros(3, 120, 150)

    for batch in fused(Results([sound, sound[:-900], sound], [guarded])):
        assert [bool(image.any()) for image in batch] == [True, False, True]


def test_a_step_may_change_the_next_one():
    crop = v1.CenterCrop(9)

    def resetting(image):
        crop.size = (random.randint(2, 20),) * 2
        return image

    files = [encoded(random.Random(6), size=(40, 30))] * 6
    assert_as_torch(Files(files, [v1.Compose([resetting, crop, v1.ToTensor()])]))


def test_a_new_machine_reads_with_pillow_while_one_process_compiles(script, tmp_path):
    source = """
        import contextlib, io, os, psutil, torch, mploader as ml
        from PIL import Image
        from mploader.loader.fuse import status

        Image.new("RGB", (2000, 1500), "red").save(file := io.BytesIO(), "JPEG")

        class Photos:
            def __len__(self):
                return 12

            def __getitem__(self, index):
                image = Image.open(io.BytesIO(file.getvalue())).resize((2, 2))
                children = psutil.Process(os.getppid()).children(recursive=True)
                return image.tobytes(), sum(map(is_compiler, children))

        def is_compiler(process):
            with contextlib.suppress(psutil.Error):
                return "self_check" in str(process.cmdline())
            return False

        loader = ml.DataLoader(Photos(), None, num_workers=2, timeout=30,
                               multiprocessing_context="fork")
        pixels, compilers = zip(*loader)
        assert set(pixels) == {Image.open(file).resize((2, 2)).tobytes()} and max(compilers) == 1
        assert "compiled" in status.why_off(loader)
        batches = iter(loader)  # whose compiler is this process's own
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), 9)
    """
    process = script(source, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    children = [int(pid) for pid in process.stdout.readline().split()]
    assert children, process.stderr.read()
    assert eventually(lambda: not any(map(is_alive, children)), 5)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
