; Every tile is visited exactly once: by persistent blocks, in bands of rows, and from last to first.
(define-fun below ((a Int) (b Int)) Bool (and (<= 0 a) (< a b)))
(declare-const tiles Int) (declare-const tile Int) (declare-const tile2 Int)
(declare-const blocks Int) (declare-const block Int) (declare-const turn Int)
(declare-const band Int) (declare-const bands Int)
(define-fun reversed ((number Int)) Int (- (- tiles 1) number))
(assert (and (below tile tiles) (>= blocks 1) (>= band 1)))

; lemma: some persistent block reaches each tile
(assert (not (and (below (mod tile blocks) blocks)
                  (>= (div tile blocks) 0)
                  (= tile (+ (mod tile blocks) (* (div tile blocks) blocks))))))

; lemma: no other block or turn reaches it
(assert (below block blocks))
(assert (= tile (+ block (* turn blocks))))
(assert (not (and (= block (mod tile blocks)) (= turn (div tile blocks)))))

; lemma: bands that divide the rows hold every row
(assert (= tiles (* bands band)))
(assert (not (and (below (div tile band) bands) (= tile (+ (* (div tile band) band) (mod tile band))))))

; lemma: reversal permutes the tiles
(assert (not (and (below (reversed tile) tiles) (= (reversed (reversed tile)) tile))))
