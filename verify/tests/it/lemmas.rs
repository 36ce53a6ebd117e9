//! The lemmas hold, and not for want of hypotheses that can be met.

use superopt_verify::{Answer, Lemma, Obligation};

#[test]
fn every_lemma_is_proved_from_hypotheses_that_can_hold() {
    for obligation in Lemma::ALL.into_iter().flat_map(Lemma::obligations) {
        assert_eq!(obligation.prove(), Answer::Proved, "{}", obligation.name);
        let hypotheses = &obligation.script[..obligation.script.rfind("(assert (not").unwrap()];
        let vacuous = Obligation { script: format!("{hypotheses}(assert (= 0 0))"), ..obligation };
        assert!(matches!(vacuous.prove(), Answer::Refuted(_)), "{}", vacuous.name);
    }
}

#[test]
fn wrong_designs_are_refuted() {
    let faults = [
        (Lemma::Streaming, "(* sum (/ from (shift to)))", "sum"),
        (Lemma::Streaming, "(/ from (shift to))", "(/ (shift to) from)"),
        (Lemma::Streaming, "(ite (= max 0.0) 1.0 max)", "max"),
        (Lemma::Merge, "(ite (= which 1) 1.0 0.0)", "0.0"),
        (Lemma::Merge, "(ite (and extreme b-empty) a (combine a b))", "(combine a b)"),
        (Lemma::Cover, "(div (+ a (- b 1)) b)", "(div a b)"),
        (Lemma::Cover, "(< a b)", "(<= a b)"),
        (Lemma::Cover, "(+ (div low size) 1)", "(div low size)"),
        (Lemma::Alignment, "(+ extent (- vector 1))", "extent"),
        (Lemma::Order, "(- (- tiles 1) number)", "(- tiles number)"),
        (Lemma::Order, "(= tiles (* bands band))", "(= bands (div tiles band))"),
        (Lemma::Ring, "(- 1 (mod issued 2))", "(mod issued 2)"),
        (Lemma::Ring, "(passes full (mod released 2))", "(passes full 0)"),
        (Lemma::Ring, "(= (+ slot 1) stages)", "(= slot stages)"),
        (Lemma::Scan, "(+ (* b c) d)", "(+ (* d a) b)"),
        (Lemma::Algebra, "(< f k)", "(<= f k)"),
        (Lemma::Algebra, "(power (- (u to) (u from)))", "(power (+ (u to) (u from)))"),
        (Lemma::Algebra, "(< j size)", "(<= j size)"),
        (Lemma::Scan, "(/ y x)", "(/ x y)"),
    ];
    for (lemma, right, wrong) in faults {
        let broken =
            lemma.obligations().into_iter().map(|o| Obligation { script: o.script.replace(right, wrong), ..o });
        assert!(broken.map(|o| o.prove()).any(|answer| matches!(answer, Answer::Refuted(_))), "{wrong}");
    }
}

#[test]
fn text_that_does_not_parse_proves_nothing() {
    assert_eq!(Obligation { name: String::new(), script: "(assert false) (assert (x".into() }.prove(), Answer::Unknown);
}
