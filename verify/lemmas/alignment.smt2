; A row of odd pitch is walked from `shift` elements before its start, so that its vectors are aligned.
(declare-const start Int) (declare-const extent Int) (declare-const vector Int) (declare-const span Int)
(declare-const at Int) (declare-const number Int)
(define-fun shift () Int (mod start vector))
(define-fun steps () Int (div (+ (+ extent (- vector 1)) (- span 1)) span))
(assert (and (>= start 0) (>= vector 1) (>= span 1)))

; lemma: the steps reach every element of the shifted row
(assert (and (<= 0 at) (< at extent)))
(assert (not (and (<= 0 (+ at shift)) (< (+ at shift) (* steps span)))))

; lemma: every vector starts at a multiple of its length, and not before the tensor
(assert (>= number 0))
(define-fun multiple () Int (+ (div start vector) number))
(assert (not (and (= (+ start (- (* number vector) shift)) (* multiple vector)) (>= multiple 0))))
