/* Regrouping: runtime/membership.py. A process is a rank, and a set of ranks is a bit mask.
 *
 * Any rank may be the first to get an error. Up to FAULTS faults follow, of any kind and at any moment. A rank gives
 * up waiting for a peer only if a fault explains it, so a search without deadlock shows that the protocol never needs
 * a timeout against a healthy rank.
 */

/* BACKLOG is how many unread views a connection keeps. An older one counts as read together with the next. */
#if defined(LONG_FOUR_RANKS)
#define RANKS 4
#define FAULTS 1
#define BACKLOG 1
#elif defined(LONG_STALE_VIEWS)
#define RANKS 3
#define FAULTS 2
#define BACKLOG 4
#else
#define RANKS 3
#define FAULTS 2
#define BACKLOG 1
#endif

#define BIT(rank) (1 << (rank))
#define ALL (BIT(RANKS) - 1)
#define HAS(set, rank) (((set) >> (rank)) & 1)
#define WITHIN(part, set) (((part) & ~(set)) == 0)
#define COUNT(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2) + HAS(set, 3))
#define LOWEST(set) ((set) & -(set))
#define OUTNUMBERS(set, rest) (COUNT(set) > COUNT(rest) || COUNT(set) == COUNT(rest) && LOWEST(set) < LOWEST(rest))
#define ANY(holds) (holds(0) || holds(1) || holds(2) || holds(RANKS - 1))
#if RANKS == 3
#define PICK(holds) if :: holds(0) -> peer = 0 :: holds(1) -> peer = 1 :: holds(2) -> peer = 2 fi
#else
#define PICK(holds) \
    if :: holds(0) -> peer = 0 :: holds(1) -> peer = 1 :: holds(2) -> peer = 2 :: holds(3) -> peer = 3 fi
#endif
#define PAIR(rank, peer) ((rank) * RANKS + (peer))

#define VIEW(round, members, ended) ((round) * 256 + (ended) * 16 + (members))
#define ROUND(view) ((view) / 256)
#define ENDED(view) ((view) / 16 % 16)
#define MEMBERS(view) ((view) % 16)

mtype = { RUNNING, AGREEING, FORMING, GONE };

/* Each rank's Membership. */
mtype phase[RANKS] = RUNNING;
byte ranks[RANKS] = ALL, members[RANKS] = ALL, round[RANKS], ended[RANKS];
short views[RANKS * RANKS]; /* the latest that a rank has from each member, and its own as last told */
byte offers[RANKS * RANKS]; /* the members with which each peer has come to the meeting of this rank's round */

/* The control connections. */
chan inbox[RANKS * RANKS] = [BACKLOG] of { short };
byte reading[RANKS] = ALL; /* peers whose connection this rank hasn't yet seen end */
byte cut[RANKS];           /* peers that nothing more reaches, not even a hang-up */
byte deaf[RANKS];          /* peers that take no more messages, but would see a hang-up */

/* What no rank knows. */
byte faults = FAULTS;    /* that may still come */
byte late;               /* ranks that have stalled. Each may wake, and stall again, at any moment */
byte troubled;           /* ranks that a fault has touched */
byte smallest = ALL;     /* of the groups that any rank has formed */
bool begun;              /* whether there has been a first error */
bool only_deaths = true; /* whether every rank that was lost has died, and was seen to hang up */
#define HEALTHY (ALL & ~troubled)

#define INBOX inbox[PAIR(rank, peer)]
#define OWN views[PAIR(rank, rank)]
#define HAS_CLOSED(peer) (phase[peer] == GONE || !HAS(ranks[peer], rank)) /* by its end, or by `narrow` */
#define IS_OPEN(peer) (peer != rank && HAS(reading[rank], peer))

hidden byte i;
hidden short unread;

#define IS_OWN(view) (ROUND(view) == round[rank] && MEMBERS(view) == members[rank])
#define IS_OUTDATED(view) \
    (ROUND(view) <= round[rank] && WITHIN(members[rank], view) && WITHIN(ENDED(view), ended[rank]) && !IS_OWN(view))
#define IS_USELESS(view) (!HAS(reading[rank], i) || IS_OUTDATED(view) || !HAS(members[rank], i) && HAS(view, rank))

/* Forget what can no longer matter, so that states don't differ by it. */
inline tidy() {
    reading[rank] = reading[rank] & ranks[rank] & (members[rank] | ~cut[rank]);
    cut[rank] = cut[rank] & reading[rank];
    ended[rank] = (phase[rank] == GONE -> 0 : ended[rank]);
    troubled = (only_deaths || OUTNUMBERS(HEALTHY, troubled) -> troubled : ALL);
    for (i : 0 .. RANKS - 1) {
        views[PAIR(rank, i)] = (HAS(members[rank], i) && IS_OWN(views[PAIR(rank, i)]) -> views[PAIR(rank, i)] : 0);
        offers[PAIR(rank, i)] = (HAS(members[rank], i) && phase[rank] != RUNNING -> offers[PAIR(rank, i)] : 0);
        do
        :: len(inbox[PAIR(rank, i)]) > 0 ->
           inbox[PAIR(rank, i)] ? <unread>;
           if
           :: IS_USELESS(unread) -> inbox[PAIR(rank, i)] ? unread
           :: else -> break
           fi
        :: else -> break
        od;
        unread = 0
    }
    i = 0
}

inline end_rank() {
    d_step { phase[rank] = GONE; ranks[rank] = 0; members[rank] = 0; round[rank] = 0; late = late & ~BIT(rank); tidy() }
}

inline blame(set) { faults--; troubled = troubled | (set) }

inline send_view(known) {
    d_step {
        OWN = VIEW(round[rank], members[rank], known);
        for (i : 0 .. RANKS - 1) {
            if
            :: i != rank && HAS(reading[rank] & ~cut[rank] & ~deaf[rank], i) && HAS(reading[i], rank) &&
               (HAS(members[i], rank) || !HAS(OWN, i)) ->
               if
               :: len(inbox[PAIR(i, rank)]) == BACKLOG -> inbox[PAIR(i, rank)] ? unread
               :: else
               fi;
               inbox[PAIR(i, rank)] ! OWN
            :: else
            fi
        }
        tidy()
    }
}

/* `_tell`. A view may miss a peer, because the rank dies half way or the peer's buffer is full. */
inline tell(known) {
    if
    :: OWN == VIEW(round[rank], members[rank], known) -> d_step { tidy() }
    :: else ->
       if
       :: send_view(known)
       :: faults > 0 && ANY(IS_OPEN) ->
          PICK(IS_OPEN);
          blame(BIT(rank));
          deaf[rank] = deaf[rank] | BIT(peer);
          send_view(known);
#ifdef BROKEN_GOES_ON_UNHEARD
          only_deaths = false
#else
          deaf[rank] = 0;
          end_rank()
#endif
       fi
    fi
}

inline set_round(number) {
    d_step {
        for (i : 0 .. RANKS - 1) { offers[PAIR(rank, i)] = 0 };
        round[rank] = number
    }
}

inline next_round() {
    phase[rank] = AGREEING;
#ifdef BROKEN_ONE_ROUND
    round[rank] = 1;
#else
    set_round(round[rank] + 1);
#endif
    tell(ended[rank])
}

inline drop_peer() { members[rank] = members[rank] & ~BIT(peer) }

/* `_follow` */
inline follow() {
    if
    :: view == 0 || !HAS(members[rank], peer)
    :: view != 0 && HAS(members[rank], peer) && !HAS(view, rank) -> end_rank()
    :: else ->
       views[PAIR(rank, peer)] = view;
       ended[rank] = ended[rank] | ENDED(view);
#ifndef BROKEN_KEEPS_OWN_MEMBERS
       members[rank] = members[rank] & MEMBERS(view);
#endif
       if
       :: ROUND(view) > round[rank] -> set_round(ROUND(view))
       :: else
       fi
    fi
}

/* `_seen_to_have_ended`, once all that the peer ever sent has been read. */
#ifdef BROKEN_ANY_HANG_UP_IS_AN_END
#define PROVES_END true
#else
#define PROVES_END (view == 0 || HAS(view, rank))
#endif

#define DISSENTS(peer) (HAS(members[rank], peer) && !IS_OWN(views[PAIR(rank, peer)]))
#define IS_SETTLED (phase[rank] == AGREEING && ENDED(OWN) == ended[rank] && !ANY(DISSENTS))

/* `_absent` and `_may_go_on`. */
#define ABSENT (ALL & ~members[rank] & ~ended[rank])
#if defined(BROKEN_NO_OUTNUMBERING)
#define MAY_GO_ON true
#elif defined(BROKEN_TIES_GO_ON)
#define MAY_GO_ON (COUNT(members[rank]) >= COUNT(ABSENT))
#else
#define MAY_GO_ON OUTNUMBERS(members[rank], ABSENT)
#endif

/* What ends a call of the group, or an attempt to form one. */
#define HAS_MOVED_ON(peer) (HAS(members[rank], peer) && (HAS(cut[rank], peer) || phase[peer] == GONE || \
    round[peer] > round[rank] || members[peer] != members[rank]))
#define IS_BUSY (phase[rank] == RUNNING || phase[rank] == FORMING)
#define MAY_FAIL (begun && faults > 0)
#define IS_AWAITED(peer) (HAS(members[rank], peer) && offers[PAIR(rank, peer)] == 0)
#define DIFFERS(peer) (HAS(members[rank], peer) && offers[PAIR(rank, peer)] != members[rank])

/* What `_agree` can find of a peer. A reset loses whatever is unread, and may take the place of any hang-up. */
#define HAS_VIEWS(peer) (HAS(members[rank], peer) && len(inbox[PAIR(rank, peer)]) > 0)
#define HANGS_UP(peer) (IS_OPEN(peer) && HAS_CLOSED(peer) && !HAS(cut[rank], peer))
#define RESETS(peer) (peer != rank && HAS(members[rank], peer) && (HAS_CLOSED(peer) || HAS(cut[rank], peer)))
#define IS_SILENT(peer) (peer != rank && DISSENTS(peer) && (HAS(late | cut[rank], peer) || faults > 0))
#define HAS_NEWS(peer) (HAS_VIEWS(peer) || HANGS_UP(peer))
#define IS_LINKED(peer) (peer != rank && phase[peer] != GONE && HAS(members[rank] & ~cut[rank], peer))

#define ON_OTHER_HOST(peer) (IS_LINKED(peer) && peer / 2 != rank / 2)
#define ACROSS (HAS(side, i) -> other_side : (HAS(other_side, i) -> side : 0))

/* The network cuts one connection, or all between two sides. Until a rank notices, that is only a delay. */
inline split() {
#if RANKS == 3
    PICK(IS_LINKED);
    if
    :: side = BIT(rank); other_side = BIT(peer); blame(side | other_side)
    :: side = BIT(rank); other_side = ALL & ~side; blame(side)
    :: side = BIT(peer); other_side = ALL & ~side; blame(side)
    fi;
#else
    PICK(ON_OTHER_HOST);
    side = BIT(2) | BIT(3); other_side = ALL & ~side; blame(side); /* rank 0's side wins the tie */
#endif
    d_step {
        for (i : 0 .. RANKS - 1) { cut[i] = cut[i] | ACROSS & reading[i] }
        only_deaths = false; side = 0; other_side = 0
    }
}

/* One turn of `_agree`'s loop. */
inline listen() {
    if
    :: PICK(HAS_VIEWS);
       INBOX ? view;
       do
       :: INBOX ? view
       :: break
       od;
       follow()
    :: PICK(HANGS_UP);
       do
       :: nempty(INBOX) -> INBOX ? view
       :: empty(INBOX) -> break
       od;
       ended[rank] = ended[rank] | (PROVES_END -> BIT(peer) : 0);
       follow();
       reading[rank] = reading[rank] & ~BIT(peer);
       drop_peer()
    :: PICK(RESETS);
       only_deaths = false;
#ifdef BROKEN_RESET_IS_AN_END
       ended[rank] = ended[rank] | BIT(peer);
#endif
       reading[rank] = reading[rank] & ~BIT(peer);
       drop_peer()
    :: PICK(IS_SILENT);
       if
       :: HAS(late | cut[rank], peer)
       :: else -> blame(BIT(peer)); late = late | BIT(peer); only_deaths = false /* it stalls, and may wake */
       fi;
       drop_peer();
       if
       :: !MAY_GO_ON -> end_rank() /* without telling a view that can't win */
       :: else
       fi
    :: ENDED(OWN) != ended[rank]
    fi;
    if
    :: phase[rank] == AGREEING -> tell(ended[rank])
    :: else
    fi
}

/* `_Meeting`: its messages name the round and nothing else. */
inline attempt() {
    phase[rank] = FORMING;
    for (i : 0 .. RANKS - 1) {
        if
        :: HAS(members[rank] & members[i] & ~cut[rank], i) && HAS(members[i], rank) && round[i] == round[rank] ->
           offers[PAIR(i, rank)] = members[rank]
        :: else
        fi
    }
    i = 0
}

/* Each rank finishes forming for itself, so the attempt may still fail on the others. */
inline form() {
    assert(!ANY(DIFFERS));
    assert(WITHIN(members[rank], smallest) || WITHIN(smallest, members[rank])); /* never two groups that go on */
    smallest = smallest & members[rank];
    phase[rank] = RUNNING;
    ranks[rank] = members[rank];
    ended[rank] = ALL & ~members[rank];
    tidy()
}

active [RANKS] proctype Rank() {
    byte rank = _pid, peer, side, other_side;
    short view;
end:
    do
    :: atomic {
           phase[rank] == AGREEING && (ANY(HAS_NEWS) || ANY(RESETS) || ANY(IS_SILENT) || ENDED(OWN) != ended[rank]) ->
           listen(); peer = 0; view = 0
       }
    :: d_step { IS_SETTLED && MAY_GO_ON -> attempt() }
    :: atomic { IS_SETTLED && !MAY_GO_ON && !ANY(HAS_NEWS) -> end_rank() }
    :: d_step { phase[rank] == FORMING && !ANY(IS_AWAITED) -> form() }
    :: atomic { IS_BUSY && (!begun || ANY(HAS_MOVED_ON)) -> begun = true; next_round(); peer = 0 }

    /* A call or an attempt times out though all are well. */
    :: atomic { IS_BUSY && MAY_FAIL && !ANY(HAS_MOVED_ON) -> faults--; next_round(); peer = 0 }
    /* The rank dies. */
    :: atomic { phase[rank] != GONE && MAY_FAIL -> blame(BIT(rank)); end_rank() }
    /* The network splits, and this rank is the first to notice. */
    :: atomic {
           MAY_FAIL && ANY(IS_LINKED) ->
           split();
           if
           :: IS_BUSY -> next_round()
           :: else -> drop_peer(); tell(ended[rank])
           fi;
           peer = 0
       }
    od
}

#define IS_WAITING(rank) (phase[rank] == AGREEING || phase[rank] == FORMING)
#define IS_OUT(rank) (HAS(HEALTHY, rank) && (phase[rank] != RUNNING || ranks[rank] != smallest))

/* When nothing moves any more, no rank may be waiting. Those that no fault has touched must be in one group, if they
 * outnumber the others, or if those were all seen to die. */
active proctype Outcome() {
    if
    :: faults > 0 && begun -> faults = 0
    :: timeout
    fi;
    timeout && !ANY(IS_WAITING);
    assert(!ANY(IS_OUT) || !only_deaths && !OUTNUMBERS(HEALTHY, troubled))
}
