; A reduction may be split in any way and its parts merged in any order.
;
; That takes a commutative monoid. `which` picks the function. A max or min is a pair of a value and whether it is
; empty, which stands for the infinity that the reals lack.
(declare-const which Int)
(define-fun extreme () Bool (>= which 2))
(define-fun combine ((a Real) (b Real)) Real
  (ite (= which 0) (+ a b) (ite (= which 1) (* a b) (ite (= (= which 2) (>= a b)) a b))))
(define-fun merge ((a Real) (a-empty Bool) (b Real) (b-empty Bool)) Real
  (ite (and extreme a-empty) b (ite (and extreme b-empty) a (combine a b))))
(define-fun identity () Real (ite (= which 1) 1.0 0.0))
(declare-const a Real) (declare-const b Real) (declare-const c Real)
(declare-const a-empty Bool) (declare-const b-empty Bool)
(assert (<= 0 which 3))

; lemma: a masked element or an empty part changes nothing
(assert (not (and (= (merge a false identity true) a) (= (merge identity true a false) a))))

; lemma: both sides of an exchange get the same total
(assert (not (and a-empty b-empty)))
(assert (not (= (merge a a-empty b b-empty) (merge b b-empty a a-empty))))

; lemma: an element added to one part is added to the merged total
(assert (not (= (merge (merge a a-empty c false) false b b-empty)
                (merge (merge a a-empty b b-empty) (and a-empty b-empty) c false))))

; lemma: so it is with integers that wrap
(declare-const x (_ BitVec 64)) (declare-const y (_ BitVec 64)) (declare-const z (_ BitVec 64))
(assert (not (and (= (bvadd (bvadd x z) y) (bvadd (bvadd x y) z)) (= (bvmul (bvmul x z) y) (bvmul (bvmul x y) z)))))
