/* The lanes of dispatch and combine: ep/exchange.py, which ep/cpu/ and ep/cuda/ both follow.
 *
 * A process is a rank. All make the same sends, but each receives when it likes, as `wait=False` allows. Whatever is
 * written holds the number of its exchange on the lane, and a rank must read no other. The group's calls are one
 * counter for each rank here; cpu_steps.pml and cuda_packets.pml have their headers.
 *
 * Fused experts (ep/cuda/fused/) are a dispatch and then a combine of another tensor, less the writes to the view.
 */

#ifdef CASE_THREE_RANKS
#define RANKS 3
#define LANES 1
#define CALLS 4
#else
#define RANKS 2
#define LANES 2
#define CALLS 4
#endif
#define READERS RANKS

#define DISPATCH 1
#define ZERO_COPY 2    /* a dispatch into the lane's view */
#define DIRECT 3       /* one that `is_direct` */
#define COMBINE 4
#define COMBINE_HELD 5 /* a combine that `holds_view`. Any other send on a held lane follows a release */
#define HOLDS_VIEW (last[lane] == ZERO_COPY || last[lane] == DIRECT)

/* An entry of the script is lane * 8 + kind. */
inline choose() {
    if
    :: !pending[0] -> lane = 0
    :: !pending[LANES - 1] -> lane = LANES - 1
    fi;
    select(kind : DISPATCH .. (HOLDS_VIEW -> COMBINE_HELD : COMBINE));
    kind = lane * 8 + kind
}

#include "script.h"

#ifdef BROKEN_ONE_HALF
#define HALF(n) 0
#else
#define HALF(n) ((n) & 1)
#endif

/* ep/buffers.py's Lane. `routing` stands for all that a sender writes for one receiver: counts, heads and serials. */
#define CELLS (RANKS * LANES * RANKS)
byte routing[2 * CELLS], rows[2 * CELLS], places[2 * CELLS], views[CELLS], posted[RANKS];
#define CELL(owner, cell) (((owner) * LANES + lane) * RANKS + (cell))
#define AT(owner, n, cell) (HALF(n) * CELLS + CELL(owner, cell))
#define N count[lane]
#define IN_ROWS 255 /* a place of -1 */

/* The row of a source that this rank wants. It isn't the row of its own term, so rows change hands. */
#define WANTED ((rank + 1) % RANKS)

#define HAS_POSTED(peer) posted[peer] >= posted[rank]
inline settle() { AWAIT_ALL(HAS_POSTED) }
inline post() { settle(); posted[rank]++ }
inline barrier() { post(); settle() }

inline send() {
    if /* The user may read a view until now. */
    :: HOLDS_VIEW -> COPY(TAKE(views[CELL(rank, peer)], N))
    :: else
    fi;
    N++; /* take_turn */
    last[lane] = kind % 8;
    pending[lane] = true;
#ifdef BROKEN_SIGNAL_BEFORE_DATA
    post();
#endif
    COPY(routing[AT(peer, N, rank)] = N); /* announce, or the serials */
    if
    :: last[lane] == DISPATCH || last[lane] == ZERO_COPY -> COPY(rows[AT(rank, N, peer)] = N) /* stage */
    :: last[lane] == DIRECT
    :: last[lane] == COMBINE -> COPY(rows[AT(peer, N, rank)] = N) /* combine's send */
    /* Each rank decides for itself whether its results lie in the view (`is_in_place`), or in another tensor. */
    :: last[lane] == COMBINE_HELD -> COPY(views[CELL(rank, peer)] = N)
    :: last[lane] == COMBINE_HELD ->
#ifndef BROKEN_KEEPS_PLACES
        COPY(places[AT(peer, N, rank)] = IN_ROWS);
#endif
        COPY(rows[AT(peer, N, rank)] = N)
    fi;
#ifndef BROKEN_SIGNAL_BEFORE_DATA
    post()
#endif
}

inline link_back() { COPY(places[AT(peer, N + 1, rank)] = N + 1) }

inline deliver() {
#ifndef BROKEN_NO_SECOND_CALL
    barrier();
#endif
    COPY(assert(places[AT(rank, N + 1, peer)] == N + 1); views[CELL(peer, rank)] = N);
#ifndef BROKEN_NO_THIRD_CALL
    barrier()
#endif
}

#ifdef BROKEN_TRUSTS_RELEASED_PLACES
#define IS_IN_VIEW (places[AT(rank, N, peer)] != 0 && places[AT(rank, N, peer)] != IN_ROWS)
#else
#define IS_IN_VIEW (last[lane] == COMBINE_HELD && places[AT(rank, N, peer)] != IN_ROWS)
#endif

inline add_term() {
    if
    :: IS_IN_VIEW -> TAKE(places[AT(rank, N, peer)], N); TAKE(views[CELL(peer, rank)], N)
    :: else -> TAKE(rows[AT(rank, N, peer)], N)
    fi
}

inline receive() {
#ifndef BROKEN_NO_SETTLE
    settle();
#endif
    COPY(TAKE(routing[AT(rank, N, peer)], N)); /* number_rows, or meet_about */
    if
    :: last[lane] == DISPATCH -> COPY(TAKE(rows[AT(peer, N, WANTED)], N)) /* fetch */
    :: last[lane] == ZERO_COPY ->
        link_back();
        COPY(TAKE(rows[AT(peer, N, WANTED)], N); views[CELL(rank, peer)] = N)
    :: last[lane] == DIRECT -> link_back(); deliver()
    :: else -> COPY(add_term())
    fi;
    pending[lane] = false
}

/* A rank sends on a lane only after its last receive there, and not at all in the middle of a direct delivery. */
#define IS_FREE (script[number + 1] -> !pending[script[number + 1] / 8] : !pending[0] || !pending[LANES - 1])
#define DELIVERS(lane) (pending[lane] && last[lane] == DIRECT)

active [RANKS] proctype Rank() {
    byte rank = _pid, number, kind, lane, peer, count[LANES], last[LANES];
    bool pending[LANES];
    do
    :: atomic { number < CALLS && IS_FREE && !DELIVERS(0) && !DELIVERS(LANES - 1) -> next_call(number) }
       lane = kind / 8;
       send();
       kind = 0; lane = 0
    :: if
       :: pending[0] -> lane = 0
       :: LANES > 1 && pending[LANES - 1] -> lane = 1
       fi;
       receive();
       lane = 0
    :: number == CALLS && !pending[0] && !pending[LANES - 1] -> break
    od
}
