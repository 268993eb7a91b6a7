/* Steps, stages and packets on the CPU: runtime/cpu/signals.py, as collectives/cpu/ uses it.
 *
 * A process is a rank. A signature, a staged cell and a packet each hold the number of their step, and a rank must
 * read no other. The script counts steps, so a call of several steps is several of its entries.
 */

#ifdef CASE_THREE_RANKS
#define RANKS 3
#define CALLS 4
#else
#define RANKS 2
#define CALLS 15
#endif
#define READERS RANKS

#define STAGED 1 /* a chunk of exchange.py's `staged` */
#define SLICES 2 /* a chunk of fullmesh, whose slices are read after the next step has begun */
#define SHORT 3  /* packets.py's `shoot`, one packet to each rank */
#define LONG 4   /* two packets */
#define POSTS 5  /* ep/cpu/context.py's `post`, which doesn't meet */

/* The first option adds nothing new. It starts the search where a tag returns, so that broken variants fail soon. */
inline choose() {
    if
    :: step == 2 || step == 10 -> kind = LONG
    :: select(kind : STAGED .. POSTS)
    fi
}

#include "script.h"
#include "tags.h"

#ifdef BROKEN_ONE_HALF
#define HALF(n) 0
#else
#define HALF(n) ((n) & 1)
#endif

#define WORDS (2 * RANKS)
byte posted[RANKS * 2], signatures[RANKS * 2], stages[RANKS * 2 * RANKS], inboxes[RANKS * 2 * WORDS];
#define POSTED(owner, n) posted[(owner) * 2 + ((n) & 1)]
#define SIGNATURE(owner, n) signatures[(owner) * 2 + ((n) & 1)]
#define STAGE(owner, n, cell) stages[((owner) * 2 + HALF(n)) * RANKS + (cell)]
#define INBOX(owner, n, word) inboxes[((owner) * 2 + HALF(n)) * WORDS + (word)]

inline meet(n) {
    POSTED(0, n) >= n && POSTED(1, n) >= n && POSTED(RANKS - 1, n) >= n;
    COPY(assert(SIGNATURE(peer, n) == n));
    unmet = false
}

inline begin() {
#ifndef BROKEN_NO_SETTLE
    if
    :: unmet -> meet(step - 1)
    :: else
    fi;
#endif
    if
    :: WIPES(step) -> d_step { for (word : 0 .. WORDS - 1) { INBOX(rank, step + 1, word) = 0 } word = 0 }
    :: else
    fi
}

inline post() { unmet = true; SIGNATURE(rank, step) = step; POSTED(rank, step) = step }

inline write_stage() { COPY(STAGE(rank, step, peer) = step) }
inline read_stages(n) { COPY(TAKE(STAGE(peer, n, rank), n)) }

#define PUT(word) INBOX(peer, step, word) = PACKET(step) /* put_packets */
#define GET(word) ACCEPT(INBOX(rank, step, word), step)  /* get_packets */

active [RANKS] proctype Rank() {
    byte rank = _pid, step, kind, peer, word;
    bool unmet, has_slices;
    do
    :: step < CALLS ->
       has_slices = (kind == SLICES);
       next_call(step);
       begin();
       if
       :: has_slices -> read_stages(step - 1)
       :: else
       fi;
       if
       :: kind == STAGED || kind == SLICES ->
#ifdef BROKEN_SIGNAL_BEFORE_DATA
           post(); write_stage();
#else
           write_stage(); post();
#endif
           meet(step);
           if
           :: kind == STAGED -> read_stages(step)
           :: else
           fi
       :: kind == SHORT -> post(); EACH(PUT(rank)); meet(step); EACH(GET(peer))
       :: kind == LONG ->
           post(); EACH(PUT(2 * rank); PUT(2 * rank + 1)); meet(step); EACH(GET(2 * peer); GET(2 * peer + 1))
       :: kind == POSTS -> post()
       fi
    :: else -> break
    od
}
