; A sum of g * exp(k * (s - max s)) runs in the same pass as the max, for every k >= 1.
;
; A score x stands here as its weight exp(k * x), which is positive, or 0 for -inf: the empty state.
; Weights keep the order of scores, and a difference of scores becomes a quotient of weights.
(define-fun larger ((a Real) (b Real)) Real (ite (>= a b) a b))
; The kernels shift by 0 while the max is -inf.
(define-fun shift ((max Real)) Real (ite (= max 0.0) 1.0 max))
; The state (max, sum) stands for some elements whose unshifted sum is `total`.
(define-fun stands-for ((max Real) (sum Real) (total Real)) Bool
  (and (>= max 0.0) (= (* sum (shift max)) total) (=> (= max 0.0) (= total 0.0))))
(define-fun rescaled ((sum Real) (from Real) (to Real)) Real (* sum (/ from (shift to))))
(declare-const max Real) (declare-const sum Real) (declare-const total Real)
(declare-const max2 Real) (declare-const sum2 Real) (declare-const total2 Real)
(declare-const g Real) (declare-const weight Real)
(define-fun both () Real (larger max max2))

; lemma: the empty state stands for no elements
(assert (not (stands-for 0.0 0.0 0.0)))

; lemma: no shift is -inf, which would turn the sums into NaN
(assert (>= max 0.0))
(assert (not (> (shift max) 0.0)))

; lemma: rescaling to a larger max keeps the total
(assert (stands-for max sum total))
(assert (>= max2 0.0))
(assert (not (stands-for both (rescaled sum max both) total)))

; lemma: an element that is not above the max joins the total
(assert (stands-for max sum total))
(assert (<= 0.0 weight max))
(assert (not (stands-for max (+ sum (* g (/ weight (shift max)))) (+ total (* g weight)))))

; lemma: two states merge, whether or not they are empty
(assert (stands-for max sum total))
(assert (stands-for max2 sum2 total2))
(assert (not (stands-for both (+ (rescaled sum max both) (rescaled sum2 max2 both)) (+ total total2))))

; lemma: the last state holds the sum shifted by the final max
(assert (stands-for max sum total))
(assert (> max 0.0))
(assert (not (= sum (/ total max))))
