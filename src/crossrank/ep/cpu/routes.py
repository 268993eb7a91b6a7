"""Who gets which token, and in which row."""

from crossrank.ep.cpu import context as c
from crossrank.ep.routing import EXTENT, NUM_ENTRIES, NUM_TOKENS, SERIAL, SLOT_FILLED, TERM_PRESENT
from crossrank.numerics.pointers import copy, float32s, int32s, int64s
from crossrank.runtime.cpu import signals
from crossrank.toolchain.cpu.jit import jit


@jit
def announce(
    lane_ptr: int, header_ptr: int, sent_ptr: int, num_tokens: int, num_slots: int, ids_ptr: int, id_bytes: int,
    weights_ptr: int, kept_ptr: int, sends_weights: bool,
) -> int:  # fmt: skip
    """Tell each rank which tokens have experts there, unless `id_bytes` is 0. Returns 1 + the index of a bad id."""
    lane, header = int64s(lane_ptr), int32s(header_ptr)
    rank, size, width = lane[c.RANK], lane[c.SIZE], lane[c.WIDTH]
    if id_bytes:
        serial = int32s(lane[c.NEXT_SERIAL])
        serial[0] = header[SERIAL] = serial[0] + 1
    c.take_turn(lane, header[SERIAL])
    if kept_ptr:
        copy(float32s(kept_ptr), float32s(weights_ptr), num_tokens * num_slots)
    if sends_weights:
        copy(float32s(c.half(lane, rank) + lane[c.SLOT_VALUES]), float32s(weights_ptr), num_tokens * num_slots)
    if not id_bytes:
        return 0

    # Until a token has been announced, `sent` holds its slots' entries in the placement table.
    sent, placement = int32s(sent_ptr), int32s(lane[c.PLACEMENT])
    for slot in range(num_tokens * num_slots):
        expert = int64s(ids_ptr)[slot] if id_bytes == 8 else int32s(ids_ptr)[slot]
        if expert < -1 or expert >= lane[c.NUM_EXPERTS]:
            return slot + 1
        sent[slot] = placement[expert] if expert >= 0 else -1
    for peer in range(size):
        counts = int32s(c.half(lane, peer) + lane[c.COUNTS]) + rank * width
        for local in range(width):
            counts[local] = 0
    for token in range(num_tokens):
        homes, peers, term = sent + token * num_slots, 0, 0
        for slot in range(num_slots):
            peers |= 1 << (homes[slot] & 63) if homes[slot] >= 0 else 0
        for peer in range(size):
            if peers >> peer & 1:
                half = c.half(lane, peer)
                counts = int32s(half + lane[c.COUNTS]) + rank * width
                entry = rank * lane[c.MAX_TOKENS] + counts[width - 1]
                counts[width - 1] += 1
                int32s(half + lane[c.HEADS])[entry] = token * 64 + term
                term += 1
                for slot in range(num_slots):
                    local = homes[slot] >> 6 if homes[slot] & 63 == peer else -1
                    int32s(half + lane[c.EXPERTS])[entry * num_slots + slot] = local
                    if local >= 0:
                        counts[local] += 1
        for slot in range(num_slots):
            filled = homes[slot] >= 0
            present = filled if lane[c.LOW_LATENCY] else slot < term
            homes[slot] = filled * SLOT_FILLED + present * TERM_PRESENT
    return 0


@jit
def number_rows(
    lane_ptr: int, header_ptr: int, counts_ptr: int, offsets_ptr: int, origins_ptr: int, terms_ptr: int, spots_ptr: int,
    ids_ptr: int, num_slots: int, max_entries: int, limit: int,
) -> int:  # fmt: skip
    """Wait for the announcements and make the routing from them. Returns a status."""
    lane, header, counts, offsets = int64s(lane_ptr), int32s(header_ptr), int32s(counts_ptr), int32s(offsets_ptr)
    if not c.owns_lane(lane, header):
        return c.LANE_TAKEN
    signals.settle(lane[c.LINK])
    half, size, width, alignment = c.half(lane, lane[c.RANK]), lane[c.SIZE], lane[c.WIDTH], lane[c.ALIGNMENT]
    announced = int32s(half + lane[c.COUNTS])
    num_entries = num_rows = fullest = offsets[0] = 0
    for source in range(size):
        num_entries += announced[source * width + width - 1]
    for local in range(lane[c.NUM_LOCAL]):
        count = counts[local] = 0
        for source in range(size):
            count += announced[source * width + local]
        int64s(lane[c.LOAD])[local] += count
        num_rows, fullest = num_rows + count, max(fullest, count)
        offsets[local + 1] = offsets[local] + ((count + alignment - 1) // alignment * alignment if alignment else limit)
    by_expert = lane[c.BY_EXPERT]
    extent = num_entries if not by_expert else offsets[lane[c.NUM_LOCAL]] if alignment else fullest
    if extent > limit:
        return extent
    header[NUM_ENTRIES], header[EXTENT] = num_entries, extent
    header[NUM_TOKENS] = num_rows if by_expert else num_entries

    entry, spots, ids = 0, int32s(spots_ptr), int32s(ids_ptr)
    if not by_expert:
        for index in range(max_entries * num_slots):
            ids[index] = -1
    for source in range(size):
        first = source * lane[c.MAX_TOKENS]
        for index in range(first, first + announced[source * width + width - 1]):
            head, experts = int32s(half + lane[c.HEADS])[index], int32s(half + lane[c.EXPERTS]) + index * num_slots
            int32s(origins_ptr)[entry], int32s(terms_ptr)[entry] = head & ~63 | source, head & 63
            for slot in range(num_slots):
                local, spot = experts[slot], -1
                if local >= 0:
                    if by_expert:
                        spot = offsets[local] + counts[local]
                    else:
                        spot = entry * num_slots
                        for other in range(num_slots):
                            spot += 0 <= experts[other] < local + (other < slot)
                        ids[spot] = local
                    counts[local] += 1
                spots[entry * num_slots + slot] = spot
            entry += 1
    return 0


@jit
def link_back(
    lane_ptr: int, header_ptr: int, origins_ptr: int, terms_ptr: int, spots_ptr: int, num_slots: int,
    zero_copy: bool, weights_ptr: int, limit: int,
) -> None:  # fmt: skip
    """Read the entries' weights from their sources, and for a zero-copy batch tell those the rows."""
    lane, weights = int64s(lane_ptr), float32s(weights_ptr)
    rank, num_terms = lane[c.RANK], c.num_terms(lane, num_slots)
    if weights_ptr and not lane[c.BY_EXPERT]:
        for index in range(limit * num_slots):
            weights[index] = 0.0
    for entry in range(int32s(header_ptr)[NUM_ENTRIES]):
        origin = int32s(origins_ptr)[entry]
        token, source = origin >> 6, origin & 63
        theirs = float32s(c.half(lane, source) + lane[c.SLOT_VALUES]) + token * num_slots
        places = int64s(c.next_half(lane, source) + lane[c.PLACES]) + token * num_terms
        if zero_copy and not lane[c.BY_EXPERT]:
            places[int32s(terms_ptr)[entry]] = entry * 64 + rank
        for slot in range(num_slots):
            spot = int32s(spots_ptr)[entry * num_slots + slot]
            if spot >= 0 and weights_ptr:
                weights[spot] = theirs[slot]
            if spot >= 0 and zero_copy and lane[c.LOW_LATENCY]:
                places[slot] = spot * 64 + rank
