/* The halves of the stages on CUDA: `stage` and `meet` in runtime/cuda/signals.py, as collectives/cuda/ uses them.
 *
 * A process is the same block on each rank, since blocks share neither stages nor flags. Headers are left out: they
 * only hold a rank back, so the stages are shown to be safe without them. A cell's data is the number of its step.
 */

#define RANKS 3
#define CALLS 5
#define READERS RANKS

#define ONE_PUSH 1   /* exchange, one chunk */
#define TWO_PUSHES 2 /* exchange with two chunks, or a chunk of fullmesh's through_stages */
#define PULL 3       /* a chunk of through_stages with PULL */
#define ZERO_COPY 4  /* rsag_zero_copy in place, which meets with nothing staged */
#define ABSENT 5     /* a call in which this block takes no step */

inline choose() { select(kind : ONE_PUSH .. ABSENT) }

#include "script.h"

#if defined(BROKEN_ONE_HALF)
#define HALF 0
#elif defined(BROKEN_HALVES_BY_CALL)
#define HALF (number & 1)
#else
#define HALF (step & 1)
#endif

byte stages[RANKS * 2 * RANKS], flags[RANKS * RANKS];
#define STAGE(owner, cell) stages[((owner) * 2 + HALF) * RANKS + (cell)]
#define FLAG(owner, source) flags[(owner) * RANKS + (source)]

inline arrive() { EACH(FLAG(peer, rank) = step) }

#ifdef BROKEN_WAITS_FOR_EQUAL
#define HAS_ARRIVED(peer) FLAG(rank, peer) == step
#else
#define HAS_ARRIVED(peer) FLAG(rank, peer) >= step
#endif

inline await_step() { AWAIT_ALL(HAS_ARRIVED) }

/* One step: write a cell for each peer, meet, and read the cell from each peer. */
inline move(written, read) {
    step++;
#ifdef BROKEN_SIGNAL_BEFORE_DATA
    arrive();
    COPY(written = step);
#else
    COPY(written = step);
    arrive();
#endif
    await_step();
    COPY(TAKE(read, step))
}

/* fullmesh's `_cell`: data waits in its receiver's stage, or in its sender's. */
inline push() { move(STAGE(peer, rank), STAGE(rank, peer)) }
inline pull() { move(STAGE(rank, peer), STAGE(peer, rank)) }

active [RANKS] proctype Block() {
    byte rank = _pid, number, step, kind, peer;
    do
    :: number < CALLS ->
       next_call(number);
       if
       :: kind == ONE_PUSH -> push()
       :: kind == TWO_PUSHES -> push(); push()
       :: kind == PULL -> pull(); push()
       :: kind == ZERO_COPY -> step++; arrive(); await_step()
       :: kind == ABSENT
       fi
    :: else -> break
    od
}
