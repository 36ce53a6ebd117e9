; Tiles cover an axis exactly once, for all sizes.
;
; A position is written as two digits, `high * size + low`. A tiling does that repeatedly: vector, lanes, repeats,
; warps, then the parts of a split and the steps of a loop, or the grid.
(define-fun ceil-div ((a Int) (b Int)) Int (div (+ a (- b 1)) b))
(define-fun below ((a Int) (b Int)) Bool (and (<= 0 a) (< a b)))
(declare-const size Int) (declare-const count Int) (declare-const extent Int) (declare-const at Int)
(declare-const high Int) (declare-const low Int) (declare-const high2 Int) (declare-const low2 Int)
(assert (>= size 1))

; lemma: no position has two sets of digits
(assert (and (below low size) (below low2 size)))
(assert (= (+ (* high size) low) (+ (* high2 size) low2)))
(assert (not (and (= high high2) (= low low2))))

; lemma: two digits stay below the product of their sizes
(assert (and (below low size) (below high count)))
(assert (not (below (+ (* high size) low) (* count size))))

; lemma: every position of a ragged axis lies in a tile
(assert (below at extent))
(assert (not (and (= at (+ (* (div at size) size) (mod at size)))
                  (below (mod at size) size)
                  (below (div at size) (ceil-div extent size)))))

; lemma: a rising mask holds from one step on
(assert (not (= (>= (+ (* size at) low) 0) (>= at (- (div low size))))))

; lemma: a falling mask holds up to one step
(assert (not (= (>= (- low (* size at)) 0) (< at (+ (div low size) 1)))))
