//! Plots as inline SVG.

use super::{colour, escaped, number, tag};

const SIZE: [f64; 2] = [390.0, 290.0];
/// The corners of the frame, lowest values first.
const FRAME: [[f64; 2]; 2] = [[56.0, 372.0], [248.0, 10.0]];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale<'a> {
    Linear,
    Logarithmic,
    /// The values 0, 1, 2 and so on have these names.
    Named(&'a [&'a str]),
}

pub struct Series {
    pub colour: usize,
    pub is_joined: bool,
    /// Each with what it says when it is pointed at.
    pub points: Vec<([f64; 2], String)>,
}

pub enum Guide {
    None,
    Diagonal,
    /// A labelled value of y.
    Level(&'static str, f64),
}

struct Axis<'a> {
    scale: Scale<'a>,
    /// Logarithms, if the scale is such.
    range: [f64; 2],
    frame: [f64; 2],
}

impl<'a> Axis<'a> {
    fn new(scale: Scale<'a>, values: impl Iterator<Item = f64>, frame: [f64; 2]) -> Self {
        let values = values.map(|value| scale.apply(value)).filter(|value| value.is_finite());
        let first = if scale == Scale::Linear { [0.0; 2] } else { [f64::INFINITY, f64::NEG_INFINITY] };
        let [low, high] = values.fold(first, |[low, high], value| [low.min(value), high.max(value)]);
        let margin = 0.04 * (high - low) + 0.01;
        Axis { scale, range: if low <= high { [low - margin, high + margin] } else { [0.0, 1.0] }, frame }
    }

    fn place(&self, value: f64) -> f64 {
        let ([low, high], [start, end]) = (self.range, self.frame);
        start + (end - start) * (self.scale.apply(value) - low) / (high - low)
    }

    fn ticks(&self) -> Vec<(f64, String)> {
        let [low, high] = self.range.map(|end| if self.scale == Scale::Logarithmic { 10f64.powf(end) } else { end });
        let round = |powers: std::ops::RangeInclusive<i32>, digits: &'static [f64]| {
            powers.flat_map(move |power| digits.iter().map(move |digit| digit * 10f64.powi(power)))
        };
        let decades = self.range[1] - self.range[0];
        let mut values: Vec<f64> = match self.scale {
            Scale::Named(names) => return (0..).map(f64::from).zip(names.iter().map(|&name| name.into())).collect(),
            Scale::Logarithmic if decades > 2.5 => round(-9..=30, &[1.0]).step_by(decades as usize / 7 + 1).collect(),
            Scale::Logarithmic if decades > 0.9 => round(-9..=30, &[1.0, 2.0, 5.0]).collect(),
            _ => {
                let step = round(-9..=30, &[1.0, 2.0, 5.0]).find(|step| step * 7.0 >= high - low).unwrap_or(high);
                (0..9).map(|count| ((low / step).floor() + f64::from(count)) * step + 0.0).collect()
            }
        };
        values.retain(|value| (low..=high).contains(value));
        values.into_iter().map(|value| (value, number(value))).collect()
    }
}

impl Scale<'_> {
    fn apply(self, value: f64) -> f64 {
        if self == Scale::Logarithmic { value.log10() } else { value }
    }
}

/// `axes` has a label and a scale for x, then for y. Points that a scale cannot show are left out.
pub fn plot(caption: &str, axes: [(&str, Scale); 2], series: &[Series], guide: Guide) -> String {
    let values = |own: usize| {
        let dimensions = if matches!(guide, Guide::Diagonal) { 0..2 } else { own..own + 1 };
        let level = if let (Guide::Level(_, level), 1) = (&guide, own) { Some(*level) } else { None };
        let points = series.iter().flat_map(|series| &series.points);
        points.flat_map(move |(point, _)| point[dimensions.clone()].to_vec()).chain(level)
    };
    let [x, y] = [0, 1].map(|own| Axis::new(axes[own].1, values(own), FRAME[own]));
    let [[left, right], [bottom, top]] = FRAME;
    let line = |class: &str, [x1, y1, x2, y2]: [f64; 4]| {
        format!("<line class=\"{class}\" x1=\"{x1:.1}\" y1=\"{y1:.1}\" x2=\"{x2:.1}\" y2=\"{y2:.1}\"/>")
    };
    let text = |anchor: &str, [x, y]: [f64; 2], text: &str| {
        format!("<text class=\"faint\" text-anchor=\"{anchor}\" x=\"{x:.1}\" y=\"{y:.1}\">{}</text>", escaped(text))
    };
    let mut svg = text("middle", [left.midpoint(right), bottom + 34.0], axes[0].0);
    svg += &format!("<g transform=\"rotate(-90)\">{}</g>", text("middle", [-top.midpoint(bottom), 10.0], axes[1].0));
    for (at, label) in x.ticks().into_iter().map(|(value, label)| (x.place(value), label)) {
        svg += &(line("grid", [at, top, at, bottom]) + &text("middle", [at, bottom + 15.0], &label));
    }
    for (at, label) in y.ticks().into_iter().map(|(value, label)| (y.place(value), label)) {
        svg += &(line("grid", [left, at, right, at]) + &text("end", [left - 5.0, at + 4.0], &label));
    }
    match guide {
        Guide::Diagonal => svg += &line("guide", [left, bottom, right, top]),
        Guide::Level(label, level) if y.place(level).is_finite() => {
            let at = y.place(level);
            svg += &(line("guide", [left, at, right, at]) + &text("start", [left + 4.0, at - 4.0], label));
        }
        _ => {}
    }
    for Series { colour: own, is_joined, points } in series {
        let placed = points.iter().map(|([a, b], title)| (x.place(*a), y.place(*b), title));
        let placed = placed.filter(|(x, y, _)| x.is_finite() && y.is_finite());
        svg += &format!("<g class=\"{}\">", colour(*own));
        if *is_joined {
            let corners = String::from_iter(placed.clone().map(|(x, y, _)| format!("{x:.1},{y:.1} ")));
            svg += &format!("<polyline class=\"line\" points=\"{corners}\"/>");
        }
        for (x, y, title) in placed.filter(|(_, _, title)| !is_joined || !title.is_empty()) {
            let title = if title.is_empty() { String::new() } else { tag("title", title) };
            svg += &format!("<circle class=\"dot\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.6\">{title}</circle>");
        }
        svg += "</g>\n";
    }
    figure(caption, SIZE, &svg)
}

/// A bar for each count, on a logarithmic scale.
pub fn bars(caption: &str, counts: &[(&str, f64)]) -> String {
    let longest = counts.iter().map(|(_, count)| count.ln_1p()).fold(1.0, f64::max);
    let bar = |(row, &(label, count)): (usize, &(&str, f64))| {
        let (y, width) = (row * 26 + 6, 170.0 * count.ln_1p() / longest);
        format!(
            "<text text-anchor=\"end\" x=\"150\" y=\"{base}\">{}</text><text x=\"{:.1}\" y=\"{base}\">{}</text>\
             <rect class=\"dot c0\" x=\"158\" y=\"{y}\" width=\"{width:.1}\" height=\"18\"/>\n",
            escaped(label),
            164.0 + width,
            number(count),
            base = y + 13,
        )
    };
    figure(caption, [SIZE[0], counts.len() as f64 * 26.0 + 8.0], &String::from_iter(counts.iter().enumerate().map(bar)))
}

fn figure(caption: &str, [width, height]: [f64; 2], svg: &str) -> String {
    let size = format!("width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\"");
    format!("<figure>{}<svg role=\"img\" {size}>{svg}</svg></figure>\n", tag("figcaption", caption))
}
