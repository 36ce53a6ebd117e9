; The laws of index algebra hold for sums of any length.
;
; Each claim is the base or the step of an induction over a sum, whose hypothesis is assumed. A split, turn, deal or ranges of an
; axis are the cover lemma, and the merge lemma lets summands come in any order. `power` is a decay as a function of its exponent.
(declare-fun a (Int) Real)
(declare-fun power (Real) Real)
(declare-fun u (Int) Real)
(declare-const n Int) (declare-const f Int) (declare-const i Int) (declare-const j Int) (declare-const m Int)
(declare-const c Real) (declare-const s Real) (declare-const t Real) (declare-const x Real) (declare-const y Real)
(declare-const holds Bool)
(define-fun picked ((k Int)) Real (ite (and (<= 0 f) (< f k)) (a f) 0.0))
(define-fun h ((to Int) (from Int)) Real (power (- (u to) (u from))))

; lemma: a masked sum of no summands picks nothing
(assert (not (= (picked 0) 0.0)))

; lemma: one more masked summand keeps the pick
(assert (>= n 0))
(assert (not (= (+ (picked n) (ite (= n f) (a n) 0.0)) (picked (+ n 1)))))

; lemma: a product of two masked operands adds nothing beyond the mask
(assert (not (= (+ s (* (ite holds x 0.0) (ite holds y 0.0))) (ite holds (+ s (* x y)) s))))

; lemma: within its range, a position is the start and its remainder from there
(assert (and (<= f i) (< i (+ f n))))
(assert (not (= (+ f (mod (- i f) n)) i)))

; lemma: a factor that is free of the axis moves across one more summand
(assert (= t (* c s)))
(assert (not (= (+ t (* c x)) (* c (+ s x)))))

; lemma: the sum of two terms' sum, or difference, is that of their sums, after one more summand too
(assert (not (and (= (+ (+ s t) (+ x y)) (+ (+ s x) (+ t y))) (= (+ (- s t) (- x y)) (- (+ s x) (+ t y))))))

; lemma: one more summand that is free of the axis counts once more
(assert (= s (* t c)))
(assert (not (= (+ s c) (* (+ t 1.0) c))))

; lemma: a mask moves across factors, and across one more summand if it is free of the axis
(assert (not (and (= (* (ite holds x 0.0) y) (ite holds (* x y) 0.0) (* (ite holds x 0.0) (ite holds y 0.0)))
                  (= (+ (ite holds s 0.0) (ite holds x 0.0)) (ite holds (+ s x) 0.0)))))

; lemma: a causal mask admits every earlier chunk whole, and no later one
(declare-const size Int) (declare-const p Int) (declare-const q Int)
(assert (and (<= 0 i) (< i size) (<= 0 j) (< j size)))
(assert (not (and (=> (< q p) (< (+ (* q size) j) (+ (* p size) i))) (=> (> q p) (> (+ (* q size) j) (+ (* p size) i))))))

; lemma: a power of a difference splits at any position
(assert (= (power (+ (- (u i) (u m)) (- (u m) (u j)))) (* (power (- (u i) (u m))) (power (- (u m) (u j))))))
(assert (not (= (h i j) (* (h i m) (h m j)))))

; lemma: the state at one position is the state at an earlier one, decayed, after one more summand too
(assert (and (= (h i j) (* (h i m) (h m j))) (= t (* (h i m) s))))
(assert (not (= (+ t (* (h i j) x)) (* (h i m) (+ s (* (h m j) x))))))

; lemma: the first and the last place that a test admits enclose every such place, after one more too
(assert (and (<= 0 j) (<= j m) (=> (< j m) (and (<= f j) (<= j n))) (=> (= j m) holds)))
(assert (not (and (<= (ite (and holds (< m f)) m f) j) (<= j (ite (and holds (> m n)) m n)))))
