; A ring's stage is never read before it is full, nor refilled while in use, for any number of stages and consumers.
;
; Take any one slot and any one consumer. `issued` fills have started and `full` have landed. The consumer has
; released the slot `released` times, and all consumers have done so `empty` times. `full` and `empty` are the
; numbers of phases that the slot's two barriers have completed.
(declare-const issued Int) (declare-const full Int) (declare-const released Int) (declare-const empty Int)
(define-fun invariant ((issued Int) (full Int) (released Int) (empty Int)) Bool
  (<= 0 empty released full issued (+ empty 1)))
; A wait sees only the parity of the barrier's phase.
(define-fun passes ((phases Int) (parity Int)) Bool (distinct (mod phases 2) parity))
(define-fun producer-passes () Bool (passes empty (- 1 (mod issued 2))))
(define-fun consumer-passes () Bool (passes full (mod released 2)))
(declare-const stages Int) (declare-const step Int) (declare-const slot Int) (declare-const turn Int)
(assert (invariant issued full released empty))

; lemma: the invariant holds at the start
(assert (not (invariant 0 0 0 0)))

; lemma: the producer refills a slot only after its release
(assert producer-passes)
(assert (not (and (= released issued) (invariant (+ issued 1) full released empty))))

; lemma: a consumer reads only its own turn's data, with no copy under way
(assert consumer-passes)
(assert (not (and (= full issued (+ released 1)) (invariant issued full (+ released 1) empty))))

; lemma: a completed phase keeps the invariant
(assert (not (and (=> (< full issued) (invariant issued (+ full 1) released empty))
                  (=> (> released empty) (invariant issued full released (+ empty 1))))))

; lemma: the producer, a copy or the slowest consumer can always go on
(assert (= released empty))
(assert (not (or producer-passes (< full issued) consumer-passes)))

; lemma: counting round the ring gives each step its slot and turn
(assert (and (<= 0 slot) (< slot stages) (= step (+ (* turn stages) slot))))
(define-fun wraps () Bool (= (+ slot 1) stages))
(define-fun next-slot () Int (ite wraps 0 (+ slot 1)))
(define-fun next-turn () Int (ite wraps (+ turn 1) turn))
(assert (not (and (< next-slot stages) (= (+ step 1) (+ (* next-turn stages) next-slot)))))
