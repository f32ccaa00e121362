"""Reads and writes the contents of tensors, for the few loads whose values lead to an address or a branch.

Such a load usually reads an array of indices that the user gave. If the kernel itself has stored to that
tensor, those stores must be carried out too. They change a private copy, and never the user's tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import numpy as np

from l2sim.problems import Ints
from l2sim.readers.ttir.arguments import Storage
from l2sim.readers.ttir.arithmetic import as_type, stored_as
from l2sim.readers.ttir.blocks import Array
from l2sim.readers.ttir.parsing import Operation, Type, refusal
from l2sim.readers.ttir.recording import locate

# Each takes what is in memory and the atomic's operands, and returns what the atomic leaves there.
_UPDATES: dict[str, Callable[..., object]] = {
    "add": np.add,
    "fadd": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


class StoresMatter(Exception):
    """A load needs what these stores wrote, so the kernel must be evaluated again with them carried out."""

    def __init__(self, stores: set[Operation]) -> None:
        self.stores = stores


class Contents:
    """The bytes of a launch's tensors, as they stand during one evaluation of the kernel.

    Attributes:
        writers: The stores and atomics that have written each storage so far.
        changes: How many writes have changed anything so far.
    """

    def __init__(self, storages: list[Storage], carried_out: Collection[Operation]) -> None:
        self.writers = defaultdict[int, set[Operation]](set)
        self.changes = 0
        self._storages, self._carried_out = storages, carried_out
        self._copies: dict[int, Array] = {}

    def read(self, operation: Operation, addresses: Ints, element: Type) -> Array:
        """Return the elements at these addresses. One that is outside its tensor reads as zero."""
        values = as_type(np.zeros(len(addresses), np.int64), element)
        for number, chosen, data, indices in self._by_storage(operation, addresses, element):
            self._check_writers(number)
            inside = (indices >= 0) & (indices < len(data))
            values[chosen[inside]] = as_type(data[indices[inside]], element)
        return values

    def write(self, operation: Operation, addresses: Ints, element: Type, values: Array) -> None:
        for _, chosen, data, indices in self._by_storage(operation, addresses, element):
            before, data[indices] = data[indices], values[chosen]
            self.changes += not np.array_equal(before, data[indices])

    def update(self, operation: Operation, addresses: Ints, element: Type, *operands: Array) -> Array:
        """Carry out an atomic for one element after another, and return what each found."""
        kind = "cas" if operation.name == "tt.atomic_cas" else operation.text.split(",")[0].strip()
        if kind not in _UPDATES:
            raise refusal(operation, "an address or a branch depends on it, and l2sim cannot carry it out")
        found = as_type(np.zeros(len(addresses), np.int64), element)
        for number, chosen, data, indices in self._by_storage(operation, addresses, element):
            self._check_writers(number)
            for place, index in zip(chosen, indices, strict=True):
                found[place] = data[index]
                data[index] = _UPDATES[kind](found[place], *(operand[place] for operand in operands))
                self.changes += bool(data[index] != found[place])
        return found

    def _check_writers(self, number: int) -> None:
        if skipped := self.writers[number].difference(self._carried_out):
            raise StoresMatter(skipped)

    def _by_storage(
        self, operation: Operation, addresses: Ints, element: Type
    ) -> Iterator[tuple[int, Ints, Array, Ints]]:
        """Yield each storage's number, the places of its addresses, its elements, and their indices there."""
        if not len(addresses):
            return
        numbers, offsets = locate(addresses, self._storages, operation)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            storage, chosen, size = (
                self._storages[number],
                np.flatnonzero(numbers == number),
                element.element_bytes,
            )
            if storage.data is None or not stored_as(element):
                raise refusal(
                    operation,
                    f"an address or a branch depends on the values in {storage.name}. Give that argument "
                    "as a NumPy array or a torch tensor that has them, in an integer type, fp16 or fp32",
                )
            if number not in self._copies:
                self._copies[number] = storage.data.copy() if self._carried_out else storage.data
            data = self._copies[number][: storage.size_bytes // size * size].view(stored_as(element))
            yield number, chosen, data, offsets[chosen] // size
