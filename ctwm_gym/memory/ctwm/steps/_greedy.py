"""The compiled loop of `selection`: lazy greedy selection with requirements."""

import numpy as np

from ctwm_gym.compilation import Array, compile_function, inline_function

SELECTED, VISIBLE = 1, 2
"""The states of a segment, beside 0. A visible one is shown elsewhere, so it satisfies a requirement at no cost."""
GAP_COST = 2
"""The tokens of one omission marker."""
_BUCKET_COUNT, _BUCKETS_PER_OCTAVE, _MAX_DENSITY = 384, 8, 2.0**16
"""The queue has a stack for each range of utility per token. Values within 9% count as equal, which saves time."""
_MAX_SKIPPED = 200
"""Selection stops after this many segments in a row do not fit."""
OUTPUT_MARGIN = 256
"""More than the requirements of one segment: a parent, a correction and the segments of a short result."""


@compile_function
def select_greedily(
    candidates: Array,
    visible: Array,
    ordered: tuple[Array, Array],
    options: tuple[int, bool, bool, int, float, float, float],
    values: tuple[Array, Array, Array],
    tables: tuple[Array, ...],
    states: Array,
    output: Array,
) -> int:
    """Select segments, each with all that it requires, by marginal utility per token. Returns their number.

    Args:
        candidates: The segments that may be selected.
        visible: The segments that are shown elsewhere.
        ordered: Segments to select first, in this order, and for each the maximum cost of the selection with it.
        options: The maximum cost, whether to add corrections and latest results, whether lone commands go to a
            summary, the fewest remaining tokens in which a passage may start, and three constants of `selection` that
            adjust costs when segments are compared. The limits apply to the unadjusted cost.
        values: Each segment's own utility, each key's utility, and each step's quota. A key counts once: its
            utility is set to 0 when it is selected.
        tables: The rows of the segments and parts, the key ids, and the rows of the actions.
        states: Each segment's state, which is updated.
        output: Receives the selected segments, in the order of selection.
    """
    segment_values, key_values, quotas = values
    required, limits = ordered
    segments, parts, key_ids, actions = tables
    max_tokens, adds_requirements, has_summary, min_passage_tokens = options[:4]
    passage_penalty, requirement_share, excess_penalty = options[4:]
    selected_counts = np.zeros(len(parts), np.int32)
    for index in visible:
        for offset in range(segments[index].key_start, segments[index].key_end):
            key_values[key_ids[offset]] = 0
    # A stack is a linked list of entries. An entry starts in the bucket of an upper bound, and is evaluated exactly
    # when it is popped.
    heads = np.full(_BUCKET_COUNT, -1, np.int32)
    links = np.empty((3 * len(candidates), 2), np.int32)
    is_candidate = np.zeros(len(states) + 1, np.bool_)
    for entry, index in enumerate(candidates):
        is_candidate[index] = True
        gain = segment_values[index]
        for offset in range(segments[index].key_start, segments[index].key_end):
            gain += key_values[key_ids[offset]]
        part = segments[index].part
        is_fragment = parts[part].end - parts[part].start > 1
        _push_entry(
            heads, links, _get_bucket(gain / (segments[index].cost + is_fragment * passage_penalty)), entry, index
        )

    entry_count = len(candidates)
    count = total_cost = required_position = skipped_count = bucket = entry = 0
    while total_cost < max_tokens and skipped_count < _MAX_SKIPPED:
        is_required = required_position < len(required)
        if is_required:
            index, remaining = required[required_position], limits[required_position] - total_cost
            required_position += 1
        else:
            while bucket < _BUCKET_COUNT and heads[bucket] < 0:
                bucket += 1
            if bucket == _BUCKET_COUNT:
                break
            entry, remaining = heads[bucket], max_tokens - total_cost
            index, heads[bucket] = links[entry, 0], links[entry, 1]
        if states[index] != 0:
            continue
        skipped_count += not is_required
        if segments[index].cost > remaining + GAP_COST:
            continue

        # Select the segment and its requirements tentatively, breadth first.
        output[count] = index
        position, end = count, count + 1
        cost = passage_count = 0
        gain = 0.0
        while position < end < len(output) - OUTPUT_MARGIN and cost <= remaining + GAP_COST:
            current = output[position]
            if states[current] == SELECTED:
                end -= 1
                output[position] = output[end]
                continue
            position += 1
            part = segments[current].part
            has_left, has_right = current > parts[part].start, current + 1 < parts[part].end
            joined_count = int(has_left and states[current - 1] == SELECTED)
            joined_count += has_right and states[current + 1] == SELECTED
            gap_change = int(has_left) + int(has_right) - joined_count - int(selected_counts[part] > 0)
            cost += segments[current].cost + GAP_COST * gap_change
            if selected_counts[part] == 0:
                cost += parts[part].marker_cost
                cost -= parts[part].summary_saving * (has_summary and parts[part].step < parts[-1].step)
                action = actions[parts[part].action]
                for other in range(action.required_start, action.required_end):
                    if adds_requirements and states[other] == 0 and segments[other].part != part:
                        output[end] = other
                        end += 1
            selected_counts[part] += 1
            passage_count += 1 - joined_count - (selected_counts[part] == parts[part].end - parts[part].start)
            states[current] = SELECTED
            if segments[current].parent >= 0 and states[segments[current].parent] != SELECTED:
                output[end] = segments[current].parent
                end += 1
            if adds_requirements and segments[current].correction >= 0 and states[segments[current].correction] == 0:
                output[end] = segments[current].correction
                end += 1
            gain += segment_values[current]
            for offset in range(segments[current].key_start, segments[current].key_end):
                gain += max(key_values[key_ids[offset]], 0)
                key_values[key_ids[offset]] = -abs(key_values[key_ids[offset]])

        # The last few tokens extend passages, since a new one would be whatever fragment happens to fit.
        is_filler = passage_count > 0 and remaining < min_passage_tokens and not is_required
        fits = position == end and cost <= remaining and not is_filler
        compared_cost = (
            segments[index].cost + requirement_share * (cost - segments[index].cost) + passage_penalty * passage_count
        )
        step = segments[index].step
        compared_cost += excess_penalty * max(0, min(cost, cost - quotas[step]))
        exact_bucket = _get_bucket(gain / max(compared_cost, 0.25 * segments[index].cost + 1))
        is_accepted = fits and (is_required or exact_bucket <= bucket)
        skipped_count *= not fits
        for tentative_position in range(count, position):  # A slice would allocate.
            current = output[tentative_position]
            for offset in range(segments[current].key_start, segments[current].key_end):
                key_values[key_ids[offset]] = abs(key_values[key_ids[offset]]) * (not is_accepted)
            if not is_accepted:
                states[current] = 0
                selected_counts[segments[current].part] -= 1
        if is_accepted:
            # Its neighbours have become cheaper, so they are evaluated again.
            for position in range(count, end):
                for other in range(output[position] - 1, output[position] + 2, 2):
                    if is_candidate[other] and states[other] == 0:
                        _push_entry(heads, links, bucket, entry_count, other)
                        entry_count += 1
            quotas[step] -= cost
            count, total_cost = end, total_cost + cost
        elif fits:
            _push_entry(heads, links, exact_bucket, entry, index)
    return count


@inline_function
def _get_bucket(density: float) -> int:
    return int(max(0, min(-_BUCKETS_PER_OCTAVE * np.log2(density / _MAX_DENSITY + 1e-30), _BUCKET_COUNT - 1)))


@inline_function
def _push_entry(heads: Array, links: Array, bucket: int, entry: int, index: int) -> None:
    links[entry, 0], links[entry, 1] = index, heads[bucket]
    heads[bucket] = entry
