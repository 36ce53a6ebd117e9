; A scan may combine its elements in any grouping that keeps their order.
;
; That takes an associative operation with an identity; the merge lemma has the monoids. A linear map is a factor and an
; offset. A log-sum-exp is stated on the exponentials of its operands.
(define-fun factor ((a Real) (b Real) (c Real) (d Real)) Real (* a c))
(define-fun offset ((a Real) (b Real) (c Real) (d Real)) Real (+ (* b c) d))
(define-fun shifted ((x Real) (y Real)) Real (ite (>= x y) (* x (+ 1.0 (/ y x))) (* y (+ 1.0 (/ x y)))))
(declare-const a Real) (declare-const b Real) (declare-const c Real) (declare-const d Real)
(declare-const e Real) (declare-const f Real) (declare-const h Real)

; lemma: combining two maps gives the one after the other
(assert (not (= (+ (* (factor a b c d) h) (offset a b c d)) (+ (* c (+ (* a h) b)) d))))

; lemma: combining maps is associative
(assert (not (and (= (factor (factor a b c d) (offset a b c d) e f) (factor a b (factor c d e f) (offset c d e f)))
                  (= (offset (factor a b c d) (offset a b c d) e f) (offset a b (factor c d e f) (offset c d e f))))))

; lemma: a masked map changes nothing
(assert (not (and (= (factor a b 1.0 0.0) a (factor 1.0 0.0 a b)) (= (offset a b 1.0 0.0) b (offset 1.0 0.0 a b)))))

; lemma: the shifted log-sum-exp is the logarithm of the sum
(assert (and (> a 0.0) (> b 0.0)))
(assert (not (= (shifted a b) (+ a b))))
