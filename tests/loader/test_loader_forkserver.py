"""Under a fork server, torch is imported once, and the user's other processes do not notice."""

SOURCE = """
    import multiprocessing, os, sys

    HAD_TORCH = "torch" in sys.modules

    class Inherited:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return sys.modules["__mp_main__"].HAD_TORCH

    def draw(queue):
        import numpy, torch

        queue.put((numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()))

    if __name__ == "__main__":
        from mploader import DataLoader

        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([])
        loader = DataLoader(Inherited(), num_workers=2, multiprocessing_context=context)
        assert [bool(flag) for flag in loader] == [True, True]
        queue = context.SimpleQueue()
        for _ in range(2):
            (process := context.Process(target=draw, args=(queue,))).start()
            process.join()
        print(len({*queue.get(), *queue.get()}))
"""


def test_workers_inherit_torch_and_other_processes_draw_their_own_numbers(run_script):
    assert run_script(SOURCE).strip() == "4"
