"""Resolves the stored ids of each layer to output labels."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fastseg.engine.structure_names import describe_unmatched_names
from fastseg.errors import InputError
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.settings.model import Label, Settings
from fastseg.volumes.model import Layer, Segmentation, normalize_name

INSTANCES = "instances"  # the one row of volumes that hold instance ids

SortKey = tuple[Any, ...]

_IGNORE = "ignore"
_MAX_SHOWN_KEYS = 5
_LABEL_TABLE_REMEDY = "Give --labels with a table of its ids and their names"


class LabelResolver:
    """Labels are matched by id, and by name on a side whose ids mean nothing to the other."""

    def __init__(
        self, reference: Segmentation, prediction: Segmentation | None, settings: Settings
    ) -> None:
        self.notes: list[str] = []
        self.problems: list[InputError] = []
        self._settings = settings
        sides = reference.layers, prediction.layers if prediction else ()
        # Only the metadata is kept, since this object is pickled with every block.
        self._layers = [[(layer.structure, layer.names) for layer in side] for side in sides]
        self._undrawn_layers = [
            {index for index, layer in enumerate(side) if not layer.is_annotated} for side in sides
        ]
        self._segment_numbers = [layer.number for layer in sides[PREDICTION]]
        self._id_by_name = _index_ids_by_name(sides[REFERENCE])
        prediction_ids = _index_ids_by_name(sides[PREDICTION])
        listed = [label for label in settings.labels or () if _is_named_id(label)]
        if reference.by_name:
            # A segment's value is arbitrary, and must not be mistaken for the id of another name.
            listed_ids = {label.ids[0] for label in listed}
            self._id_by_name = {
                name: id for name, id in self._id_by_name.items() if id not in listed_ids
            }
        else:
            _check_agreement(reference, self._id_by_name, listed)
        reference_ids = self._id_by_name | {
            normalize_name(label.name): label.ids[0]
            for label in listed
            if label.prediction_ids is None
        }
        renumbered = any(reference_ids.get(name, id) != id for name, id in prediction_ids.items())
        self._is_named = reference.by_name, bool(prediction and prediction.by_name) or renumbered
        if renumbered and prediction and not (reference.by_name or prediction.by_name):
            self.notes.append("the two sides number their labels differently: matched by name")
        self._name_by_id = {
            id: name for layer in reference.layers for id, name in layer.names.items()
        }
        self._structures = [layer.structure for side in sides for layer in side if layer.structure]
        spellings = [*self._name_by_id.values(), *self._structures]
        self._spelling = {normalize_name(name): name for name in reversed(spellings)}
        self._keys_by_id: list[dict[int | None, list[LabelKey]]] = [
            defaultdict(list),
            defaultdict(list),
        ]
        self._keys_by_name: list[dict[str, list[LabelKey]]] = [defaultdict(list), defaultdict(list)]
        self._translated = settings.binarize
        self._index_labels()
        self._index_overrides()
        if prediction and self._is_named[0] != self._is_named[1]:
            self._match_names_to_ids(
                *((reference, prediction) if self._is_named[0] else (prediction, reference))
            )
        for side, segmentation in enumerate((reference, prediction)):
            if segmentation:
                self._check_findable(side, segmentation)
        if prediction and not (self._settings.lesions.instances or self.matches_by_id):
            self._compare_names(prediction.name)

    def resolve_keys(self, side: int, layer: int, value: int) -> Sequence[LabelKey]:
        """The rows to which a layer's id belongs."""
        structure, names = self._layers[side][layer]
        name = structure or names.get(value)
        if side == REFERENCE and self.is_ignored(layer, value):
            return ()
        if self._settings.lesions.instances:
            return (INSTANCES,)
        if self._settings.binarize:
            return [label.key for label in self._settings.labels or ()] or (1,)
        if side == PREDICTION and self._explicit_keys:
            number = self._segment_numbers[layer] if structure else value
            explicit = self._explicit_keys.get(number, [])
            implicit = self._resolve_implicit_keys(side, name, value)
            if self._settings.labels is None or self._is_named[side]:
                implicit = [] if explicit else [k for k in implicit if k not in self._renumbered]
            return list(dict.fromkeys([*explicit, *implicit]))
        return self._resolve_implicit_keys(side, name, value)

    def is_ignored(self, layer: int, value: int) -> bool:
        """Whether a reference layer's id marks voxels that leave every count."""
        structure, names = self._layers[REFERENCE][layer]
        name = structure or (names.get(value) if self._is_named[REFERENCE] else None)
        if name and normalize_name(name) in self._ignored_names:
            return True
        # In a structure's own file, 1 is the structure whatever its id.
        return value == self._settings.ignore and not (structure and value == 1)

    @property
    def has_ignore_label(self) -> bool:
        return self._settings.ignore is not None or (
            self._is_named[REFERENCE] and _IGNORE in self._spelling
        )

    def is_named(self, side: int) -> bool:
        return self._is_named[side]

    def find_reassigned_ids(self, reference_ids: np.ndarray) -> set[int]:
        """Reference ids that mean another label in the prediction, and have no id there."""
        if self._settings.labels is not None or not self.matches_by_id:
            return set()
        return {id for id in self._explicit_keys.keys() - self._renumbered if id in reference_ids}

    def get_tolerances(self, keys: list[LabelKey]) -> list[float | None]:
        if self._settings.labels is not None:
            listed = {label.key: label.tolerance for label in self._settings.labels}
            return [listed[key] for key in keys]
        overrides = (x for x in self._settings.label_overrides if x.tolerance is not None)
        tolerances = {self._get_override_key(label): label.tolerance for label in overrides}
        return [tolerances.get(key) for key in keys]

    def _get_override_key(self, label: Label) -> LabelKey:
        """The row that a label describes where no list of labels is given."""
        if isinstance(label.key, int):
            is_named = self._is_named[REFERENCE]
            return self._name_by_id.get(label.key, label.key) if is_named else label.key
        name = normalize_name(label.key)
        if not self._is_named[REFERENCE] and name in self._id_by_name:
            return self._id_by_name[name]
        return self._spelling.get(name, label.key)

    def _index_overrides(self) -> None:
        settings = self._settings
        self._explicit_keys: dict[Any, list[LabelKey]] = {}  # by the prediction's id
        self._renumbered: set[LabelKey] = set()
        has_numbers = any(self._segment_numbers) or not any(
            structure for structure, _ in self._layers[PREDICTION]
        )
        for label in (settings.labels or settings.label_overrides) if has_numbers else ():
            if label.prediction_ids is not None:
                key = label.key if settings.labels else self._get_override_key(label)
                self._renumbered.add(key)
                self._translated = True
                for id in label.prediction_ids:
                    self._explicit_keys.setdefault(id, []).append(key)
        ignored = (x.name for x in settings.label_overrides if x.ids == (settings.ignore,))
        self._ignored_names = {_IGNORE, str(settings.ignore), *map(normalize_name, ignored)}

    def _resolve_implicit_keys(self, side: int, name: str | None, value: int) -> Sequence[LabelKey]:
        id: int | None = value
        if self._is_named[side] and name:
            id = self._id_by_name.get(normalize_name(name), int(name) if name.isdecimal() else None)
        if self._settings.labels is not None:
            by_id = self._keys_by_id[REFERENCE if self._is_named[side] and name else side]
            by_name = self._keys_by_name[side].get(normalize_name(name), []) if name else []
            return list(dict.fromkeys(by_name + by_id.get(id, [])))
        if self._is_named[REFERENCE] and not name and self._id_by_name:
            name = self._name_by_id.get(value)
        if name and (id is None or self._is_named[REFERENCE]):
            return (self._spelling.setdefault(normalize_name(name), name),)
        return (value if id is None else id,)

    def get_confusion_key(self, side: int, value: int) -> LabelKey:
        """What the confusion matrix calls an id of a side's only layer."""
        translated = any(self._is_named) or (side == PREDICTION and self._translated)
        return next(iter(self.resolve_keys(side, 0, value)), value) if translated else value

    def order_keys(self, present_keys: set[LabelKey]) -> list[LabelKey]:
        """The table's rows in order, given those that the volumes hold."""
        if self._settings.labels is not None:
            return [label.key for label in self._settings.labels]
        for side, layers in enumerate(self._layers if self._structures else ()):
            for index, (structure, _) in enumerate(layers):
                if structure and (side == REFERENCE or index not in self._undrawn_layers[side]):
                    present_keys.update(self.resolve_keys(side, index, 1))
        return sorted(present_keys, key=_get_default_sort_key)

    def get_sort_key(self, key: LabelKey) -> SortKey:
        """Return a value that ascends in the order of `order_keys`."""
        if self._settings.labels is None:
            return _get_default_sort_key(key)
        return False, self._listed_indices[key]

    @cached_property
    def _listed_indices(self) -> dict[LabelKey, int]:
        return {label.key: index for index, label in enumerate(self._settings.labels or ())}

    def get_names(self, keys: list[LabelKey]) -> list[str]:
        listed = {label.key: label.name for label in self._settings.labels or ()}
        prediction_names = (
            {} if self._is_named[1] or not self._layers[1] else self._layers[PREDICTION][0][1]
        )
        return [
            listed.get(key)
            or (
                key
                if isinstance(key, str)
                else self._name_by_id.get(key) or prediction_names.get(key, "")
            )
            for key in keys
        ]

    def get_annotated_keys(self) -> set[LabelKey] | None:
        """The rows that the reference has a file or segment for; None for a label map."""
        return self._list_named_keys(REFERENCE) if self._is_named[REFERENCE] else None

    def get_undrawn_keys(self) -> set[LabelKey]:
        """The rows of the structures that the reference names, but has no contours for."""
        layers = self._undrawn_layers[REFERENCE]
        return {key for layer in layers for key in self.resolve_keys(REFERENCE, layer, 1)}

    @property
    def matches_by_id(self) -> bool:
        return not any(self._is_named)

    def _index_labels(self) -> None:
        for label in self._settings.labels or ():
            predicted = label.ids if label.prediction_ids is None else label.prediction_ids
            self._translated |= predicted != label.ids
            name = normalize_name(label.name or str(label.key))
            for side, ids in enumerate((label.ids, predicted)):
                for id in ids:
                    self._keys_by_id[side][id].append(label.key)
                if self._is_named[side] or not (label.ids or ids):
                    self._keys_by_name[side][name].append(label.key)
            if _is_named_id(label):
                self._id_by_name[name] = label.ids[0]

    def _check_findable(self, side: int, segmentation: Segmentation) -> None:
        """Refuse a label that only a name stands for, on a side that has no names."""
        if self._is_named[side] or segmentation.layers[0].names:
            return
        for label in self._settings.labels or ():
            if not (label.ids or (side == PREDICTION and label.prediction_ids)):
                raise InputError(
                    segmentation.name,
                    f"its ids have no names, so the label {label.key} cannot be found in it",
                    _LABEL_TABLE_REMEDY,
                )

    def _compare_names(self, prediction_name: str) -> None:
        """List the names that are on one side only."""
        sides = self._list_named_keys(REFERENCE), self._list_named_keys(PREDICTION)
        for title, rows in zip(("reference", "prediction"), sides, strict=True):
            if rows is not None and not rows:
                self.notes.append(f"the {title} is matched by name, and has none of the labels")
        reference_keys, prediction_keys = sides
        if reference_keys is None or prediction_keys is None:
            return
        declared_keys = reference_keys | self.get_undrawn_keys()
        unmatched = reference_keys - prediction_keys, prediction_keys - declared_keys
        lists = []
        for side, title in enumerate(("reference", "prediction")):
            if unmatched[side]:
                # A structure that --labels omits has no row, but may be the one that is meant.
                candidates = [
                    name
                    for name, keys in self._iterate_names(1 - side)
                    if unmatched[1 - side].issuperset(keys)
                ]
                names = set(self.get_names(list(unmatched[side])))
                lists.append(f"only the {title} has {describe_unmatched_names(names, candidates)}")
        if len(lists) == 2 and self._settings.labels is None:
            remedy = (
                "List the names of equal structures in --label-aliases, or select the labels with"
                " --labels"
            )
            cause = f"some names have no match: {'; '.join(lists)}"
            self.problems.append(InputError(prediction_name, cause, remedy))
        else:
            self.notes += lists

    def _iterate_names(self, side: int) -> Iterator[tuple[str, Sequence[LabelKey]]]:
        """Yield each stored name of a side with its rows, except structures that were not drawn."""
        for layer, (structure, names) in enumerate(self._layers[side]):
            if layer not in self._undrawn_layers[side]:
                for id, name in ({1: structure} if structure else names).items():
                    yield name, self.resolve_keys(side, layer, id)

    def _list_named_keys(self, side: int) -> set[LabelKey] | None:
        """The rows of a side's stored names; None if it has none."""
        if not any(structure or names for structure, names in self._layers[side]):
            return None
        return {key for _, keys in self._iterate_names(side) for key in keys}

    def _match_names_to_ids(self, named: Segmentation, numbered: Segmentation) -> None:
        """Make sure that one side's names can be found among the other's ids."""
        labels = self._settings.labels or ()
        if numbered.layers[0].names or self._settings.lesions.instances or self._settings.binarize:
            return
        if self._renumbered and not self._id_by_name:
            return
        if any(label.name for label in labels) or all(map(str.isdecimal, self._structures or "-")):
            return
        ids = _index_ids_by_name(named.layers)
        if self._structures or not (ids or not any(layer.names for layer in named.layers)):
            raise InputError(
                numbered.name,
                f"its ids have no names, but the structures of {named.name} are matched by name",
                _LABEL_TABLE_REMEDY,
            )
        self._id_by_name = ids
        self.notes.append("one side has no label names, so segments were matched by their values")


def _get_default_sort_key(key: LabelKey) -> SortKey:
    return isinstance(key, str), key


def select_shown_keys(keys: Iterable[LabelKey], limit: int = _MAX_SHOWN_KEYS) -> list[LabelKey]:
    """Return the few keys that `format_keys` depends on."""
    return heapq.nsmallest(limit + 1, keys, key=_get_default_sort_key)


def format_keys(keys: Iterable[LabelKey], limit: int = _MAX_SHOWN_KEYS) -> str:
    texts = list(map(str, select_shown_keys(keys, limit)))
    return ", ".join(texts[:limit] + ["..."] * (len(texts) > limit))


def _is_named_id(label: Label) -> bool:
    return len(label.ids) == 1 and bool(label.name) and isinstance(label.key, int)


def _check_agreement(reference: Segmentation, stored: dict[str, int], listed: list[Label]) -> None:
    """Refuse a table from another version of the labels, which would misname every row."""
    for label in listed:
        if (id := stored.get(normalize_name(label.name), label.key)) != label.key:
            raise InputError(
                reference.name,
                f"its own table gives {label.name} the id {id}, but --labels gives it {label.key}",
                "Leave out --labels, or give it the names alone or the file's own ids",
            )


def _index_ids_by_name(layers: Sequence[Layer]) -> dict[str, int]:
    """The id of each stored name, unless ids repeat from layer to layer."""
    ids = {normalize_name(name): id for layer in layers for id, name in layer.names.items()}
    return ids if len(set(ids.values())) == len(ids) else {}
