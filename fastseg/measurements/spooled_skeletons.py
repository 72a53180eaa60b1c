"""The skeleton of a 3D mask whose bits exceed the memory limit, computed in temporary files."""

import itertools
from collections.abc import Iterator

import numpy as np

from fastseg import kernels
from fastseg.measurements.skeletons import PACKED_COPY_COUNT, Bits, PackedVolume
from fastseg.rle.box import Box
from fastseg.spools import SpoolFile
from fastseg.volumes.model import Grid


class _WordFile:
    """An array of 64-bit words that starts as zeros, and is read and written in slices."""

    def __init__(self, length: int) -> None:
        self._file, self._length = SpoolFile.create_temporary(is_buffered=False), length

    def __getitem__(self, window: slice) -> np.ndarray:
        start, stop, _ = window.indices(self._length)
        self._file.read_into(8 * start, (words := np.zeros(stop - start, np.int64)).data)
        return words

    def __setitem__(self, window: slice, words: np.ndarray) -> None:
        self._file.write_bytes(8 * window.start, words.data)


class SpooledVolume(PackedVolume):
    """Only one window of words is in memory, with the neighbors of its voxels on both ends."""

    def __init__(self, box: Box, grid: Grid, memory_bytes: int) -> None:
        super().__init__(box, grid)
        self._grid, first = grid, self._spare_count
        self._window_length = length = max(memory_bytes // (8 * PACKED_COPY_COUNT), first)
        last = self._word_count - first
        self._windows = [slice(x, min(x + length, last)) for x in range(first, last, length)]

    @property
    def required_bytes(self) -> int:
        return 8 * (PACKED_COPY_COUNT * self._window_length + 4 * self._spare_count)

    def allocate_bits(self) -> Bits:
        return _WordFile(self._word_count)

    def iterate_slabs(self) -> Iterator[PackedVolume]:
        """Yield parts of about one window, for `add_slab`. Each starts at a plane of this one."""
        axis = self._strides.index(self._steps[0])
        depth = max(64 * self._window_length // self._steps[0], 1)
        for start in range(self.box.low[axis], self.box.high[axis], depth):
            box = self.box.split_at(axis, start)[1].split_at(axis, start + depth)[0]
            yield PackedVolume(box.intersect(self.box), self._grid)

    def add_slab(self, bits: Bits, slab: PackedVolume, slab_bits: np.ndarray) -> None:
        start, shift = divmod(int(np.dot(slab.box.get_offset_in(self.box), self._strides)), 64)
        words, window = slab_bits.view(np.uint64), slice(start, start + len(slab_bits))
        shifted = words << shift
        shifted[1:] |= words[:-1] >> (63 - shift) >> 1
        bits[window] |= shifted.view(np.int64)

    def _read_window(self, bits: Bits, number: int) -> np.ndarray:
        window = self._windows[number]
        return bits[window.start - self._spare_count : window.stop + self._spare_count]

    def _list_words(self, padded: np.ndarray) -> np.ndarray:
        return np.flatnonzero(padded[self._spare_count : -self._spare_count]) + self._spare_count

    def _thin_bits(self, bits: Bits, is_strict: bool) -> bool:
        """Each pass removes one side. It skips a window where all six sides have been stable."""
        spare, has_erased = self._spare_count, False
        change_times = np.full(len(self._windows), -1)
        previous_end = np.empty(0, np.int64)  # of the last window, as it was before this pass
        for time, step in enumerate(itertools.cycle(self._side_steps)):
            if change_times.max() < (min_time := time - len(self._side_steps)):
                break
            for number, window in enumerate(self._windows):
                if change_times[max(number - 1, 0) : number + 2].max() < min_time:
                    continue
                previous = (words := self._read_window(bits, number)).copy()
                if number and change_times[number - 1] == time:
                    previous[:spare] = previous_end
                previous_end = previous[-2 * spare : -spare].copy()
                is_changed, is_erased = kernels.thinning.remove_borders(
                    *(words, previous, self._list_words(words), np.array([step])),
                    *(*self._steps, is_strict),
                )
                if is_changed:
                    bits[window], change_times[number] = words[spare:-spare], time
                has_erased |= is_erased
        return has_erased

    def _fill_components(self, seeds: Bits, bits: Bits) -> None:
        numbers, spare = range(len(self._windows)), self._spare_count
        pending = set(numbers)
        while pending:
            number = pending.pop()
            grown, words = self._read_window(seeds, number), self._read_window(bits, number)
            if kernels.thinning.fill_components(
                grown, words, self._list_words(words), *self._steps
            ):
                seeds[self._windows[number]] = grown[spare:-spare]
                pending.update(x for x in (number - 1, number + 1) if x in numbers)
