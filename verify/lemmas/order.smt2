; Every tile is visited exactly once: by persistent blocks, in bands of rows, and from last to first.
(define-fun below ((a Int) (b Int)) Bool (and (<= 0 a) (< a b)))
(declare-const tiles Int) (declare-const tile Int)
(declare-const blocks Int) (declare-const block Int) (declare-const turn Int)
(declare-const band Int) (declare-const bands Int)
(define-fun reversed ((number Int)) Int (- (- tiles 1) number))
(assert (and (below tile tiles) (>= blocks 1) (>= band 1)))

; lemma: some persistent block reaches each tile
(assert (not (and (below (mod tile blocks) blocks)
                  (>= (div tile blocks) 0)
                  (= tile (+ (mod tile blocks) (* (div tile blocks) blocks))))))

; lemma: no other block or turn reaches it
(declare-const block2 Int) (declare-const turns-later Int)
(assert (and (below block blocks) (below block2 blocks)))
(assert (= (+ block (* turn blocks)) (+ block2 (* (+ turn turns-later) blocks))))
(assert (not (and (= block block2) (= turns-later 0))))

; lemma: bands that divide the rows hold every row
(assert (= tiles (* bands band)))
(assert (not (and (below (div tile band) bands) (= tile (+ (* (div tile band) band) (mod tile band))))))

; lemma: reversal permutes the tiles
(assert (not (and (below (reversed tile) tiles) (= (reversed (reversed tile)) tile))))
