//! Self-contained pages with no script. Every function here takes text, escapes it, and gives markup.

pub mod drawing;
pub mod plot;

const COLOURS: usize = 10;

pub fn escaped(text: &str) -> String {
    let mut markup = String::new();
    for c in text.chars() {
        match c {
            '&' | '<' | '>' | '"' | '\'' => markup += &format!("&#{};", c as u32),
            _ if c.is_control() && c != '\n' => markup.extend(c.escape_default()),
            _ => markup.push(c),
        }
    }
    markup
}

/// `body` is markup.
pub fn page(title: &str, body: &str) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         {}<style>\n{}</style>\n{}{body}</html>\n",
        tag("title", title),
        include_str!("style.css"),
        tag("h1", title),
    )
}

pub fn tag(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>\n", escaped(text))
}

/// `body` is markup, which is hidden until it is asked for.
pub fn folded(summary: &str, body: &str) -> String {
    format!("<details>{}{body}</details>\n", tag("summary", summary))
}

pub fn table<Row: IntoIterator<Item = String>>(head: &[&str], rows: impl IntoIterator<Item = Row>) -> String {
    let row = |row: Row| format!("<tr>{}</tr>", String::from_iter(row.into_iter().map(|cell| tag("td", &cell))));
    let head = String::from_iter(head.iter().map(|cell| tag("th", cell)));
    format!(
        "<div class=\"wide\"><table><tr>{head}</tr>{}</table></div>\n",
        String::from_iter(rows.into_iter().map(row))
    )
}

/// The class that gives an element the colour of this number.
pub fn colour(number: usize) -> String {
    format!("c{}", number % COLOURS)
}

pub fn swatch(number: usize) -> String {
    format!("<span class=\"swatch {}\"></span>", colour(number))
}

pub fn legend<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let key = |(number, name)| format!("<span class=\"key\">{}{}</span> ", swatch(number), escaped(name));
    format!("<p>{}</p>\n", String::from_iter(names.into_iter().enumerate().map(key)))
}

/// A number with three digits, or all of those before the point.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 1e6 || (size < 1e-3 && size > 0.0) => format!("{value:.1e}"),
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        size => format!("{value:.*}", (2.0 - size.log10().floor()) as usize)
            .trim_end_matches('0')
            .trim_end_matches('.')
            .into(),
    }
}
