"""What lies behind an activation, for the tests that look there."""


def op_of(activation, **options):
    formula = activation._formula
    return formula.variant(formula.usual_selectors(options)).op
